-- Calling absent jobs back. A call stands until its job arrives, so a worker may die holding it.
--
-- <shard>calls:<queue>   sorted set: message id -> when a worker of that queue may take it
-- <shard>message:<id>    MessagePack: queue, key, waiter id, job id, body
-- <shard>running:<id>    the token of the delivery that is running that message

local notices = need('notices')
local calls = { RETAKE_MS = 2000 }

local REPLY_BYTES = 512 * 1024

local served, reply_bytes, bodies_read = {}, 0, 1
for _, queue in ipairs(SERVED) do
  served[queue] = true
end

-- An operation that has a body takes it first, or its failure would leave it to the next one.
function calls.next_body()
  bodies_read = bodies_read + 1
  return ARGV[bodies_read]
end

-- Returns the queue, key, waiter id, job id and body, or nothing.
function calls.read_message(shard, id)
  local stored = redis.call('GET', shard .. 'message:' .. id)
  if stored then
    return cmsgpack.unpack(stored)
  end
end

function calls.store_message(shard, id, due, queue, key, waiter_id, job_id, body)
  write('ZADD', shard .. 'calls:' .. queue, due, id) -- first, as it alone can fail
  write('SET', shard .. 'message:' .. id, cmsgpack.pack(queue, key, waiter_id, job_id, body))
end

function calls.delete_message(shard, id, queue)
  write('ZREM', shard .. 'calls:' .. queue, id)
  write('DEL', shard .. 'message:' .. id)
end

-- Puts the message in the reply. Returns false if it has to stay where it is for now.
local function hand_over(shard, queue, id, lull)
  if reply_bytes > REPLY_BYTES then
    return false
  end
  local due_calls = shard .. 'calls:' .. queue
  local running_for = redis.call('PTTL', shard .. 'running:' .. id)
  if running_for > 0 then
    write('ZADD', due_calls, NOW + math.min(running_for, calls.RETAKE_MS), id)
    return true
  end
  local ok, _, key, waiter_id, job_id, body = pcall(calls.read_message, shard, id)
  if not (ok and type(body) == 'string') then
    write('ZREM', due_calls, id)
    return true
  end
  write('ZADD', due_calls, NOW + calls.RETAKE_MS + (lull or 0), id)
  reply_bytes = reply_bytes + #body
  bodies[#bodies + 1] = body
  notices.tell_caller({ 'call', queue, shard, id, key, waiter_id, job_id, #bodies })
  return true
end

-- Makes a stored message due at once, ahead of those whose backoff has merely run out.
local function offer(shard, queue, id)
  if write('ZADD', shard .. 'calls:' .. queue, 'XX', 'CH', NOW / 1000, id) == 1 then
    notices.broadcast('queue:' .. queue, { 'ring', queue, shard })
  end
end

-- A parked message is stored already. A job that stayed in its own queue gets a call made for it.
local function call_job(lock, waiter)
  local shard, queue, id = lock.shard, waiter.queue, waiter.message or waiter.id
  if not waiter.message then
    calls.store_message(shard, id, NOW, queue, lock.key, id, waiter.job_id, waiter.note or '')
  end
  if not (served[queue] and hand_over(shard, queue, id)) then
    offer(shard, queue, id)
  end
end

-- These two run inside other people's operations, which a damaged queue must not fail. Its jobs
-- then miss their turns, as if their workers had stopped.
function calls.call_job(lock, waiter)
  pcall(call_job, lock, waiter)
end

function calls.hang_up(lock, waiter)
  if waiter.called and not waiter.message then
    pcall(calls.delete_message, lock.shard, waiter.id, waiter.queue)
  end
end

-- Hands over up to `most` due calls, and offers them again `lull` ms later than usual (clock.py).
-- Returns the ms until the next, or false.
function calls.take(shard, queue, most, lull)
  local due_calls = shard .. 'calls:' .. queue
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', due_calls, '-inf', NOW, 'LIMIT', 0, most)) do
    hand_over(shard, queue, id, lull)
  end
  local due = redis.call('ZRANGE', due_calls, 0, 0, 'WITHSCORES')[2]
  return due ~= nil and math.max(due - NOW, 0)
end

-- Hands over one message, which a line in another shard has called. Returns whether it exists.
function calls.fetch(shard, queue, id)
  local exists = redis.call('EXISTS', shard .. 'message:' .. id) == 1
  if exists and not hand_over(shard, queue, id) then
    offer(shard, queue, id)
  end
  return exists
end

-- Returns { how many messages the queue has here, then up to `most` ids from the index `start` }.
function calls.list(shard, queue, start, most)
  local due_calls = shard .. 'calls:' .. queue
  local page = redis.call('ZRANGE', due_calls, start, start + most - 1)
  table.insert(page, 1, redis.call('ZCOUNT', due_calls, '-inf', '+inf'))
  return page
end

-- Returns { body = its index among the reply's bodies }, or false.
function calls.read(shard, id)
  local body = select(5, calls.read_message(shard, id))
  bodies[#bodies + 1] = body
  return body ~= nil and { body = #bodies }
end

-- Lets other workers take a call that this one has no slot for. Returns true.
function calls.share(shard, queue, id)
  offer(shard, queue, id)
  return true
end

return calls
