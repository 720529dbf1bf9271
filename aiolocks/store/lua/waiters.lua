-- The stored line of a lock.
--
-- <shard>waiters:<key>        hash: waiter id -> MessagePack waiter
-- <shard>lane:<lane>:<key>    sorted set: waiter id -> ticket
--
-- The line is the lanes merged by ticket. Coroutines have one lane, ordered jobs another, and each
-- job queue one more, so that a queue whose workers are stopped can be passed as a whole.

local calls = need('calls')
local waiters = { HERE = 'here', ORDERED = 'ordered', ON_TIME = 1, LATE = 2 }

function waiters.open_line(lock)
  if not lock.line then
    lock.line, lock.due_is_known = { lanes = {}, turns = {} }, true
  end
end

function waiters.key(lock)
  return lock.shard .. 'waiters:' .. lock.key
end

function waiters.lane_key(lock, lane)
  return lock.shard .. 'lane:' .. lane .. ':' .. lock.key
end

function waiters.read(lock, id)
  local stored = lock.line and redis.call('HGET', waiters.key(lock), id)
  return stored and cmsgpack.unpack(stored)
end

function waiters.write(lock, waiter)
  redis.call('HSET', waiters.key(lock), waiter.id, cmsgpack.pack(waiter))
  lock.changed = true
end

function waiters.stand(lock, waiter)
  redis.call('ZADD', waiters.lane_key(lock, waiter.lane), digits(waiter.ticket), waiter.id)
  lock.line.lanes[waiter.lane] = lock.line.lanes[waiter.lane] or waiters.ON_TIME
  lock.changed = true
end

function waiters.step_out(lock, waiter)
  redis.call('ZREM', waiters.lane_key(lock, waiter.lane), waiter.id)
  lock.changed = true
end

function waiters.find_turn(lock, id)
  for index, turn in ipairs(lock.line.turns) do
    if turn.id == id then
      return turn, index
    end
  end
end

function waiters.end_turn(lock, id)
  local turn, index = waiters.find_turn(lock, id)
  return turn and table.remove(lock.line.turns, index)
end

function waiters.remove(lock, waiter)
  waiters.step_out(lock, waiter)
  waiters.end_turn(lock, waiter.id)
  calls.hang_up(lock, waiter)
  redis.call('HDEL', waiters.key(lock), waiter.id)
  if lock.line.lanes[waiter.lane] then
    lock.line.lanes[waiter.lane] = waiters.ON_TIME -- or its new head would never be called
  end
end

return waiters
