-- Places in line for jobs that are not present: parked ones, and ordered ones still on their way.

local calls, line, waiters = need('calls'), need('line'), need('waiters')
local places = {}

-- Turns a present waiter into a parked job. With a `message` id the body is that message, and
-- comes due after `delay` ms. Without, the job stays in its own queue and the body is a note.
-- Returns false if the token no longer waits, as when it was granted the lock a moment ago.
function places.park(shard, key, token, receipt, id, queue, message, delay)
  local body = need('mail').next_body()
  local lock = open_lock(shard, key)
  local waiter = waiters.read(lock, id)
  if not waiter or waiter.token ~= token then
    return signed_before(receipt)
  end
  waiter.token, waiter.deadline, waiter.ttl, waiter.queue = nil, nil, nil, queue
  if message then
    waiter.message = message
    calls.store_message(shard, message, queue, key, id, waiter.job_id, body)
    redis.call('ZADD', shard .. 'calls:' .. queue, NOW + delay, message)
    redis.call('DEL', shard .. 'running:' .. message)
  else
    waiter.note = body
  end
  waiters.write(lock, waiter)
  line.admit(lock)
  return sign(receipt)
end

-- Takes a place for an ordered job that is about to be sent. It is good for `grace` ms.
function places.reserve(shard, key, job, grace)
  local lock = open_lock(shard, key)
  waiters.open_line(lock)
  if not waiters.read(lock, job.id) then
    local waiter = {
      id = job.id, holder = job.id, lane = waiters.ORDERED, ticket = next_number(), limit = 1,
      job = job.name, job_id = job.job_id, queue = job.queue, patience = job.patience,
      sending = NOW + grace,
    }
    waiters.write(lock, waiter)
    waiters.stand(lock, waiter)
    line.admit(lock)
  end
  return true
end

-- The send goes on for `grace` ms more or, with false, has succeeded.
function places.expect(shard, key, id, grace)
  local lock = open_lock(shard, key)
  local waiter = waiters.read(lock, id)
  if waiter and waiter.sending then
    waiter.sending = grace and NOW + grace or nil
    waiters.write(lock, waiter)
    local turn = waiters.find_turn(lock, id)
    if turn then
      turn.deadline = line.turn_deadline(waiter)
      line.call(lock, waiter)
    end
  end
  return true
end

-- Removes an absent job that cannot come when called. One that is `gone` never will; one that is
-- only held up comes back with its ticket, and if it is ordered the line waits for it.
function places.dismiss(shard, key, id, gone)
  local lock = open_lock(shard, key)
  local waiter = waiters.read(lock, id)
  if waiter and waiter.lane == waiters.ORDERED then
    if gone and not (waiter.holder and find_holder(lock, waiter.holder)) then
      line.overtake(lock, waiter)
    end
  elseif waiter and not waiter.token then
    waiters.remove(lock, waiter)
  end
  line.admit(lock)
  return true
end

return places
