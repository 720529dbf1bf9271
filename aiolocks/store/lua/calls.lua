-- Calling absent jobs back. A call stands until its job arrives, so a worker may die holding it.
--
-- <shard>calls:<queue>   sorted set: message id -> when a worker of that queue may take it
-- <shard>message:<id>    MessagePack: queue, key, waiter id, job id, body
-- <shard>running:<id>    the token of the delivery that is running that message

local calls = {}

local RETAKE_MS = 2000
local REPLY_BYTES = 512 * 1024

local served, reply_bytes = {}, 0
for _, queue in ipairs(SERVED) do
  served[queue] = true
end

function calls.store_message(shard, id, queue, key, waiter_id, job_id, body)
  redis.call('SET', shard .. 'message:' .. id, cmsgpack.pack(queue, key, waiter_id, job_id, body))
end

function calls.delete_message(shard, id, queue)
  redis.call('ZREM', shard .. 'calls:' .. queue, id)
  redis.call('DEL', shard .. 'message:' .. id)
end

-- Puts the message in the reply. Returns false if it has to stay where it is for now.
local function hand_over(shard, queue, id)
  if reply_bytes > REPLY_BYTES then
    return false
  end
  local due_calls = shard .. 'calls:' .. queue
  local running_for = redis.call('PTTL', shard .. 'running:' .. id)
  if running_for > 0 then
    redis.call('ZADD', due_calls, NOW + math.min(running_for, RETAKE_MS), id)
    return true
  end
  local _, key, waiter_id, job_id, body = read_message(shard, id)
  if not body then
    redis.call('ZREM', due_calls, id)
    return true
  end
  redis.call('ZADD', due_calls, NOW + RETAKE_MS, id)
  reply_bytes = reply_bytes + #body
  bodies[#bodies + 1] = body
  notes[#notes + 1] = { 'call', queue, shard, id, key, waiter_id, job_id, #bodies }
  return true
end

-- Makes a stored message due at once, ahead of those whose backoff has merely run out.
local function offer(shard, queue, id)
  if redis.call('ZADD', shard .. 'calls:' .. queue, 'XX', 'CH', NOW / 1000, id) == 1 then
    need('mail').broadcast('queue:' .. queue, { 'ring', queue, shard })
  end
end

-- A parked message is stored already. A job that stayed in its own queue gets a call made for it.
function calls.call_job(lock, waiter)
  local shard, queue, id = lock.shard, waiter.queue, waiter.message or waiter.id
  if not waiter.message then
    calls.store_message(shard, id, queue, lock.key, waiter.id, waiter.job_id, waiter.note or '')
    redis.call('ZADD', shard .. 'calls:' .. queue, NOW, id)
  end
  if not (served[queue] and hand_over(shard, queue, id)) then
    offer(shard, queue, id)
  end
  waiter.called = true
end

function calls.hang_up(lock, waiter)
  if waiter.called and not waiter.message then
    calls.delete_message(lock.shard, waiter.id, waiter.queue)
  end
  waiter.called = nil
end

-- Hands over up to `most` due calls. Returns the milliseconds until the next, or false.
function calls.take(shard, queue, most)
  local due_calls = shard .. 'calls:' .. queue
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', due_calls, '-inf', NOW, 'LIMIT', 0, most)) do
    hand_over(shard, queue, id)
  end
  local due = redis.call('ZRANGE', due_calls, 0, 0, 'WITHSCORES')[2]
  return due ~= nil and math.max(due - NOW, 0)
end

-- Lets other workers take a call that this one has no slot for.
function calls.share(shard, queue, id)
  offer(shard, queue, id)
  return true
end

return calls
