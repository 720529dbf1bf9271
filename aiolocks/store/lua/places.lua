-- Places in line for jobs that are not present: parked ones, and ordered ones still on their way.

-- Turns a present waiter into a parked job. With a `message` id the body is that message, and
-- comes due after `delay` ms. Without, the job stays in its own queue and the body is a note.
-- Returns false if the token no longer waits, as when it was granted the lock a moment ago.
function ops.park(shard, key, token, receipt, id, queue, message, delay)
  local body = next_body()
  local lock = open_lock(shard, key)
  local waiter = read_waiter(lock, id)
  if not waiter or waiter.token ~= token then
    return signed_before(receipt)
  end
  waiter.token, waiter.queue = nil, queue
  if message then
    waiter.message = message
    store_message(shard, message, queue, key, id, waiter.job_id, body)
    redis.call('ZADD', shard .. 'calls:' .. queue, NOW + delay, message)
    redis.call('DEL', shard .. 'running:' .. message)
  else
    waiter.note = body
  end
  write_waiter(lock, waiter)
  admit(lock)
  return sign(receipt)
end

-- Takes a place for an ordered job that is about to be sent. It is good for `grace` ms.
function ops.reserve(shard, key, job, grace)
  local lock = open_lock(shard, key)
  open_line(lock)
  if not read_waiter(lock, job.id) then
    local waiter = {
      id = job.id, holder = job.id, lane = ORDERED, ticket = next_number(), limit = 1,
      job = job.name, job_id = job.job_id, queue = job.queue, patience = job.patience,
      sending = NOW + grace,
    }
    write_waiter(lock, waiter)
    stand(lock, waiter)
    admit(lock)
  end
  return true
end

-- The send goes on for `grace` ms more or, with false, has succeeded.
function ops.expect(shard, key, id, grace)
  local lock = open_lock(shard, key)
  local waiter = read_waiter(lock, id)
  if waiter and waiter.sending then
    waiter.sending = grace and NOW + grace or nil
    write_waiter(lock, waiter)
    local turn = find_turn(lock, id)
    if turn then
      turn.deadline = turn_deadline(waiter)
      call(lock, waiter)
    end
  end
  return true
end

-- Removes an absent job that cannot come when called. One that is `gone` never will; one that is
-- only held up comes back with its ticket, and if it is ordered the line waits for it.
function ops.dismiss(shard, key, id, gone)
  local lock = open_lock(shard, key)
  local waiter = read_waiter(lock, id)
  if waiter and waiter.lane == ORDERED then
    if gone and not (waiter.holder and find_holder(lock, waiter.holder)) then
      overtake(lock, waiter)
    end
  elseif waiter and not waiter.token then
    remove_waiter(lock, waiter)
  end
  admit(lock)
  return true
end
