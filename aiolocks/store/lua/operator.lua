-- Looking at locks and claims, and freeing them by force.

local line, mail, waiters = need('line'), need('mail'), need('waiters')
local operator = {}

local function open_either(shard, kind, key)
  return kind == LOCK and open_lock(shard, key) or open_record(shard, CLAIM, key)
end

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
function operator.inspect(shard, kind, key)
  local record, holders = open_either(shard, kind, key), {}
  for index, holder in ipairs(record.holders) do
    holders[index] = describe(holder)
  end
  return { holders, count_waiting(record) }
end

-- The first `most` waiters of each lane: { ticket, state, process, job, job id, queue, ms }.
function operator.list_line(shard, key, most)
  local lock, rows = open_lock(shard, key), {}
  local function add(id)
    local waiter = waiters.read(lock, id)
    if waiter then
      local absent = waiter.called and 'called' or waiter.process and 'parked' or 'queued'
      rows[#rows + 1] = {
        digits(waiter.ticket), waiter.token and 'present' or absent, waiter.process or false,
        waiter.job or false, waiter.job_id or false, waiter.queue or false,
        math.max(NOW - waiter.ticket / 1000, 0),
      }
    end
  end
  for _, turn in ipairs(lock.line and lock.line.turns or {}) do
    add(turn.id)
  end
  for lane in pairs(lock.line and lock.line.lanes or {}) do
    for _, id in ipairs(redis.call('ZRANGE', waiters.lane_key(lock, lane), 0, most - 1)) do
      add(id)
    end
  end
  return rows
end

-- Returns { ttl, holder } for a token that holds the lock, else false.
function operator.restore(shard, key, token)
  local holder = find_holder(open_lock(shard, key), token)
  return holder ~= nil and { holder.ttl, describe(holder) }
end

-- Removes these holders and no others. Returns whether any was still there.
function operator.force(shard, kind, key, tokens, receipt)
  local record, freed = open_either(shard, kind, key), false
  for _, token in ipairs(tokens) do
    local holder = drop_holder(record, token)
    if holder and kind == LOCK then
      mail.tell_owner(token, { 'lost', token })
      -- A kept place would block the key just as the holder did.
      local waiter = holder.place and waiters.read(record, holder.place)
      if waiter then
        line.overtake(record, waiter)
      end
    end
    freed = freed or holder ~= nil
  end
  line.admit(record)
  return freed and sign(receipt) or signed_before(receipt)
end

return operator
