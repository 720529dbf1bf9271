-- Places in line for jobs that are not present: parked ones, and ordered ones still on their way.

local calls, line, waiters = need('calls'), need('line'), need('waiters')
local places = {}

-- Turns a present waiter into a parked job. With a `message` id the body is that message, and
-- comes due after `delay` ms. Without, the job stays in its own queue and the body is wake data.
-- Returns false if the token no longer waits, as when it was granted the lock a moment ago.
function places.park(shard, key, token, receipt, id, queue, message, delay)
  local body = calls.next_body()
  local lock = open_record(shard, LOCK, key)
  local waiter = waiters.read(lock, id)
  if not waiter or waiter.token ~= token then
    return signed_before(receipt)
  end
  if message then
    calls.store_message(shard, message, NOW + delay, queue, key, id, waiter.job_id, body)
    write('DEL', shard .. 'running:' .. message)
  end
  waiters.park(lock, waiter, queue, message or nil, not message and body or nil)
  line.admit(lock)
  return sign(receipt)
end

-- Takes a place for an ordered job that is about to be sent. It is good for `grace` ms.
-- Returns true.
function places.reserve(shard, key, job, grace)
  local lock = open_record(shard, LOCK, key)
  if not waiters.read(lock, job.id) then
    refuse_new_work()
    waiters.open_line(lock, waiters.ORDERED)
    waiters.reserve(lock, job, NOW + grace)
    line.admit(lock)
  end
  return true
end

-- The send goes on for `grace` ms more or, with false, has succeeded. Returns true.
function places.expect(shard, key, id, grace)
  local lock = open_record(shard, LOCK, key)
  local waiter = waiters.read(lock, id)
  if waiter and waiter.sending then
    waiters.confirm(lock, waiter, grace and NOW + grace or nil)
    local awaited = lock.line.order and lock.line.order.awaited
    if awaited and awaited.id == id then
      line.call(lock, waiter)
    end
    line.admit(lock)
  end
  return true
end

-- Turns the token's lease into a turn of `ms` for the caller `id`, which has gone to wait for
-- another key. It has no waiter here meanwhile, so the turn simply lapses. Returns true.
function places.keep_room(shard, key, token, id, ms)
  local lock = open_record(shard, LOCK, key)
  local holder = find_holder(lock, token)
  if holder then
    waiters.open_line(lock, waiters.HERE)
    drop_holder(lock, token)
    waiters.begin_turn(lock, { id = id, limit = holder.limit }, NOW + ms)
  end
  return true
end

local function forget_drop(lock, id)
  local key = waiters.dropped_key(lock, id)
  local queue = redis.call('GET', key)
  if queue then
    write('DEL', key)
    calls.hang_up(lock, { id = id, queue = queue, called = queue ~= '' })
  end
end

-- Takes an absent waiter out of the line. Returns true. `why` is one of
--   'delayed'  it comes back with its ticket, so only an ordered one needs to keep its place
--   'gone'     it never will, and an ordered one is reported as overtaken
--   'left'     it has no more use for this key
function places.dismiss(shard, key, id, why)
  local lock = open_record(shard, LOCK, key)
  local waiter = waiters.read(lock, id)
  if not waiter and why ~= 'delayed' then
    forget_drop(lock, id)
  end
  if waiter and waiter.lane == waiters.ORDERED and why ~= 'left' then
    if why == 'gone' and not waiters.is_running(lock, waiter) then
      need('order').overtake(lock, waiter)
    end
  elseif waiter and not (waiter.token or waiters.is_running(lock, waiter)) then
    waiters.remove(lock, waiter)
  elseif lock.line and not waiter then
    waiters.end_turn(lock, id)
  end
  line.admit(lock)
  return true
end

-- Returns the name of the job, if the waiter has been called and has not come. Otherwise false.
function places.is_called(shard, key, id)
  local lock = open_record(shard, LOCK, key)
  local waiter = waiters.read(lock, id)
  return waiter ~= nil and waiters.state(lock, waiter) == 'called' and waiter.job or false
end

-- A parked job's message is going back to a broker. An ordered job keeps its place. Returns true.
function places.unpark(shard, key, id)
  local lock = open_record(shard, LOCK, key)
  local waiter = waiters.read(lock, id)
  if waiter and waiter.lane == waiters.ORDERED and not waiter.token then
    waiters.unpark(lock, waiter)
  end
  return places.dismiss(shard, key, id, 'delayed')
end

return places
