-- Looking at locks and claims, and freeing them by force.

local line, notices, waiters = need('line'), need('notices'), need('waiters')
local operator = {}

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
  return { holders, count_waiting(record) }
end

-- Returns the first `most` waiters of each lane: { ticket, state, process, job, job id, queue, ms }.
-- Returns false if there are none.
function operator.list_line(shard, key, most)
  local lock, rows = open_record(shard, LOCK, key), {}
  local function add(id)
    local waiter = waiters.read(lock, id)
    if waiter then
      rows[#rows + 1] = {
        digits(waiter.ticket), waiters.state(lock, waiter), waiter.process or false,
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
        line.overtake(record, waiter)
      end
    end
    freed = freed or holder ~= nil
  end
  line.admit(record)
  return freed and sign(receipt) or signed_before(receipt)
end

return operator
