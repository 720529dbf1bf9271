-- Looking at locks and claims, and mending them by force.

local calls, line, notices = need('calls'), need('line'), need('notices')
local order, waiters = need('order'), need('waiters')
local operator = {}

local DROPPED_MS = 7 * 24 * 3600 * 1000

local function count_waiting(lock)
  if not lock.line then
    return 0
  end
  line.head(lock, waiters.HERE) -- the dead are not waiting
  local count = redis.call('HLEN', waiters.key(lock))
  for _, holder in ipairs(lock.holders) do
    count = count - (holder.place and 1 or 0)
  end
  return count
end

-- Returns { holders, number waiting }.
function operator.inspect(shard, key, kind)
  local record, holders = open_record(shard, kind, key), {}
  for index, holder in ipairs(record.holders) do
    holders[index] = describe(holder)
  end
  local waiting = count_waiting(record)
  if string.sub(key, 1, 9) == 'debounce:' then -- most of its dispatches stand in no line
    waiting = math.max(waiting, redis.call('HLEN', shard .. 'debounce:' .. key) - 1 - #holders)
  end
  return { holders, waiting }
end

-- 'open' while an absent waiter's turn runs, and 'missed' if there was room and it did not come.
local function turn_of(lock, waiter, leads_lane)
  local turn = waiters.find_turn(lock, waiter.id)
  if turn then
    return waiters.turn_ends(turn) > NOW and 'open' or 'missed'
  elseif waiter.token or not leads_lane then
    return false
  end
  local passed = lock.line.lanes[waiter.lane] == waiters.LATE or order.has_missed_turn(lock, waiter)
  local unswept = not (lock.holders[1] or lock.line.turns[1]) and (lock.line.due or 0) <= NOW
  return (passed or unswept) and 'missed'
end

-- Returns the first `most` waiters of each lane whose tickets are above `after`, or false. Each is
--   { ticket, state, process, job, job id, queue, ms waited, waiter id, ordered, turn (see above),
--     ms until its retry is due, ms of order_timeout left }
function operator.list_line(shard, key, most, after)
  local lock, rows = open_record(shard, LOCK, key), {}
  local function add(id, leads_lane)
    local waiter = waiters.read(lock, id)
    if waiter and waiter.ticket > tonumber(after or 0) then
      local ordered, turn = waiter.lane == waiters.ORDERED, turn_of(lock, waiter, leads_lane)
      rows[#rows + 1] = {
        digits(waiter.ticket), waiters.state(lock, waiter), waiter.process or false,
        waiter.job or false, waiter.job_id or false, waiter.queue or false,
        math.max(NOW - waiter.ticket / 1000, 0), id, ordered, turn,
        math.max((waiter.back_at or 0) - NOW, 0),
        ordered and turn and order.time_left(lock, waiter) or false,
      }
    end
  end
  for _, turn in ipairs(lock.line and lock.line.turns or NONE) do
    add(turn.id)
  end
  for lane in pairs(lock.line and lock.line.lanes or NONE) do
    local range = { waiters.lane_key(lock, lane), '(' .. (after or 0), '+inf', 'LIMIT', 0, most }
    for index, id in ipairs(redis.call('ZRANGEBYSCORE', unpack(range))) do
      add(id, index == 1 and not after)
    end
  end
  return rows[1] and rows or false
end

-- Returns { ttl, holder } for a token that holds the lock, else false.
function operator.restore(shard, key, token)
  local holder = find_holder(open_record(shard, LOCK, key), token)
  return holder ~= nil and { holder.ttl, describe(holder) }
end

-- Removes these holders and no others. Returns whether any was still there.
function operator.force(shard, key, kind, tokens, receipt)
  local record, freed = open_record(shard, kind, key), false
  for _, token in ipairs(tokens) do
    local holder = drop_holder(record, token)
    if holder and kind == LOCK then
      notices.tell_owner(token, { 'lost', token })
      -- A kept place would block the key just as the holder did.
      local waiter = holder.place and waiters.read(record, holder.place)
      if waiter then
        order.overtake(record, waiter)
      end
    end
    freed = freed or holder ~= nil
  end
  line.admit(record)
  return freed and sign(receipt) or signed_before(receipt)
end

-- Passes over a waiter, if it is still absent. Returns whether it was.
function operator.skip(shard, key, id, receipt)
  local lock = open_record(shard, LOCK, key)
  local waiter = waiters.read(lock, id)
  if not waiter or waiter.token or waiters.is_running(lock, waiter) then
    return signed_before(receipt)
  end
  local remove = waiter.lane == waiters.ORDERED and order.overtake or waiters.remove
  remove(lock, waiter)
  line.admit(lock)
  return sign(receipt)
end

-- Takes a job out of the line and sends for it, so that a worker ends it as skipped.
-- <shard>dropped:<waiter id>:<key> tells it so, and has the queue of any call that was made for it.
-- Returns whether it was waiting.
function operator.drop(shard, key, id, receipt)
  local lock = open_record(shard, LOCK, key)
  local waiter = waiters.read(lock, id)
  if not waiter or waiters.is_running(lock, waiter) then
    return signed_before(receipt)
  end
  waiters.remove(lock, waiter)
  local needs_call = waiter.queue and not waiter.token
  if needs_call then
    calls.call_job(lock, waiter)
  elseif waiter.token then
    notices.tell_owner(waiter.token, { 'lost', waiter.token })
  end
  local queue = needs_call and not waiter.message and waiter.queue or ''
  write('SET', waiters.dropped_key(lock, id), queue, 'PX', DROPPED_MS)
  line.admit(lock)
  return sign(receipt)
end

return operator
