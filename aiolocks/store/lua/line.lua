-- Who is next in a line, and what happens when there is room.
--
-- <shard>due   sorted set: contended key -> when it next needs a look
--
-- A waiter with a token is present, until its deadline, and is granted the lock. An absent one is
-- called, and a turn keeps its room meanwhile.

local calls, notices, waiters = need('calls'), need('notices'), need('waiters')
local line = {}

local TURN_MS = 2000
-- A called job takes several round trips to come back, which may be as long as a few brief holds.
local BRIEF_MS, WAY_BACK_MS, MOST_AHEAD = 50, 20, 3

function line.call(lock, waiter)
  if waiter.queue and not waiter.called and not waiter.sending then
    calls.call_job(lock, waiter)
    waiters.mark_called(lock, waiter)
  end
end

-- The first waiter of a lane, once the dead are cleared away.
function line.head(lock, lane)
  while true do
    local id = redis.call('ZRANGE', waiters.lane_key(lock, lane), 0, 0)[1]
    if not id then
      lock.line.lanes[lane] = nil
      return nil
    end
    local waiter = waiters.read(lock, id)
    if waiter and (not waiter.token or waiter.deadline > NOW) then
      return waiter
    elseif waiter and (waiter.queue or lane == waiters.ORDERED) then
      waiters.depart(lock, waiter)
      return waiter
    elseif budget <= 0 then
      lock.unfinished, lock.changed = true, true
      return nil
    end
    budget = budget - 1
    waiters.remove(lock, waiter or { id = id, lane = lane })
  end
end

-- The first ordered job, once the overdue are passed over, unless it has missed its turn.
local function ordered_head(lock)
  local order = need('order')
  while true do
    local waiter = line.head(lock, waiters.ORDERED)
    if not waiter or waiter.token then
      return waiter
    elseif not order.is_overdue(lock, waiter) then
      if not order.has_missed_turn(lock, waiter) then
        return waiter
      end
      lock.order_due = order.pass_by(lock, waiter)
      return nil
    elseif budget <= 0 then
      lock.unfinished = true
      return nil
    end
    budget = budget - 2
    order.overtake(lock, waiter)
  end
end

function line.first_in_line(lock)
  local first
  for lane, state in pairs(lock.line.lanes) do
    local head = lane == waiters.ORDERED and ordered_head or line.head
    local waiter = state == waiters.ON_TIME and head(lock, lane)
    if waiter and (not first or waiter.ticket < first.ticket) then
      first = waiter
    end
  end
  return not lock.unfinished and first or nil
end

-- The lease ends when the waiter's presence would have, so dead waiters cost one ttl in all.
function line.grant(lock, waiter)
  if lock.rate then
    need('rates').charge(lock, waiter.token, waiter.limit)
    return waiters.start(lock, waiter)
  end
  local holder = hold(lock, waiter.token, waiter.deadline, waiter.ttl, waiter.limit,
    waiter.process, waiter.job, waiter.job_id)
  waiters.start(lock, waiter, holder)
  return holder
end

-- Once one queue misses a turn, each has to show that it is served before anybody waits for it.
local function mark_queues_late(lock)
  for lane in pairs(lock.line.lanes) do
    local waiter = lane ~= waiters.HERE and lane ~= waiters.ORDERED and line.head(lock, lane)
    if waiter and not waiter.token then
      lock.line.lanes[lane] = waiters.LATE
      line.call(lock, waiter)
    end
  end
end

local function end_missed_turns(lock)
  local turns, missed = lock.line.turns, false
  for index = #turns, 1, -1 do
    local is_over = waiters.turn_ends(turns[index]) <= NOW
    if is_over and budget <= 0 then
      lock.unfinished = true
    elseif is_over then
      budget = budget - 1
      local waiter = waiters.read(lock, table.remove(turns, index).id)
      if waiter and waiter.lane == waiters.ORDERED then
        need('order').miss_turn(lock, waiter)
      elseif waiter and waiter.token and not waiter.queue then
        waiters.remove(lock, waiter) -- a rate's waiter that is alive comes back with its ticket
      elseif waiter then
        waiters.stand(lock, waiter)
        missed = true
      end
    end
  end
  if missed then
    mark_queues_late(lock)
  end
end

-- Moves the line as far as there is room. `asker` hears of its own grant in its reply.
function line.admit(lock, asker)
  if not lock.line then
    return
  end
  lock.changed = true
  end_missed_turns(lock)
  local awaited = lock.line.order and lock.line.order.awaited
  local first = awaited and awaited.missed and line.head(lock, waiters.ORDERED)
  if first and first.id == awaited.id then
    ordered_head(lock) -- its timeout also runs while those who passed it hold the lock
  end
  while lock.rate or has_room(lock, lock.holders[1] and lock.holders[1].limit or math.huge) do
    local waiter = line.first_in_line(lock)
    if not waiter or not has_room(lock, waiters.limit(lock, waiter)) then
      -- If a strict waiter has died, those behind it need not wait for the holders.
      lock.head_deadline = waiter and waiter.token and waiter.deadline
      if waiter and lock.rate then
        local ready = need('rates').ready_at(lock, waiters.limit(lock, waiter), 1)
        lock.rate_due = ready > NOW and ready or nil
      end
      return
    elseif budget <= 0 then
      lock.unfinished = true
      return
    end
    budget = budget - 2
    waiters.step_out(lock, waiter)
    local token = waiter.token
    if token and token == asker then
      line.grant(lock, waiter)
    elseif token and not lock.rate then
      notices.tell_owner(token, { 'grant', token, digits(line.grant(lock, waiter).fence) })
    elseif token then
      waiters.begin_turn(lock, waiter, NOW + TURN_MS)
      notices.tell_owner(token, { 'turn', token })
    else
      waiters.begin_turn(lock, waiter, NOW + TURN_MS)
      if waiter.lane == waiters.ORDERED then
        need('order').await(lock, waiter)
      end
      line.call(lock, waiter)
    end
  end
end

-- How many of the first in line should be present, since their wait will be short.
function line.wanted_ahead(lock)
  return lock.line.brief and (tonumber(lock.line.brief) or 1) or 0
end

function line.note_hold(lock, ms)
  lock.line.brief = ms < BRIEF_MS and math.min(math.ceil(WAY_BACK_MS / (ms + 1)), MOST_AHEAD)
end

-- While holds are brief, the next jobs travel back during the current one instead of after it.
function line.call_ahead(lock)
  local first = lock.line and lock.line.brief and (lock.holders[1] or lock.line.turns[1])
    and line.first_in_line(lock)
  if not first then
    return
  elseif not first.token then
    line.call(lock, first)
  end
  local lane = waiters.lane_key(lock, first.lane)
  for _, id in ipairs(first.lane ~= waiters.HERE
    and redis.call('ZRANGE', lane, 1, line.wanted_ahead(lock) - 1) or NONE) do
    local waiter = waiters.read(lock, id)
    if waiter and waiters.state(lock, waiter) == 'parked' then
      line.call(lock, waiter)
    end
  end
end

-- When the line can next move without anybody's help, or the earlier time already on file.
function line.next_due(lock)
  local due = lock.unfinished and NOW or lock.head_deadline or math.huge
  due = math.min(due, lock.order_due or due, lock.rate_due or due)
  for _, holder in ipairs(lock.holders) do
    due = math.min(due, holder.deadline)
  end
  for _, turn in ipairs(lock.line.turns) do
    due = math.min(due, waiters.turn_ends(turn))
  end
  return math.min(due, lock.line.due or math.huge)
end

function line.save(lock)
  local state, index = lock.line, lock.shard .. 'due'
  if not state.turns[1] and redis.call('EXISTS', waiters.key(lock)) == 0 then
    lock.line = nil
    if state.order and state.order.tended then
      need('order').stop_tending(lock, state.order)
    end
    if state.due then
      pcall(write, 'ZREM', index, lock.key)
    end
    return
  end
  local due = line.next_due(lock)
  if due < (state.due or math.huge) then
    state.due = due
    pcall(write, 'ZADD', index, due, lock.key) -- without it, heartbeats still move the line
    -- Workers look every second, which is soon enough for a dead holder but not for a rate.
    -- Other waiters sleep until the time that they were last told.
    local is_urgent = lock.rate or state.lanes[waiters.HERE] or state.lanes[waiters.ORDERED]
    if is_urgent and not lock.due_is_known then
      notices.broadcast('alarms', { 'alarm', lock.shard, due - NOW })
    end
  end
end

local function move(shard, key, prepare)
  local lock = open_record(shard, LOCK, key)
  if lock.line then
    prepare(lock)
    line.admit(lock)
    save_record(lock)
  end
end

-- Moves the lines that an index has as due. Returns the ms until the next one is, or false.
function line.work_off(shard, index_name, prepare)
  local index = shard .. index_name
  while true do
    local key, due = unpack(redis.call('ZRANGE', index, 0, 0, 'WITHSCORES'))
    if not key or tonumber(due) > NOW or budget <= 0 then
      return key ~= nil and math.max(due - NOW, 0)
    end
    budget = budget - 3
    write('ZREM', index, key)
    pcall(move, shard, key, prepare) -- a damaged key is for its own callers to hear of
  end
end

-- Returns as work_off does.
function line.sweep(shard)
  return line.work_off(shard, 'due', function(lock)
    lock.line.due, lock.due_is_known = nil, true
  end)
end

return line
