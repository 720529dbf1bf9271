-- One delivery of a message at a time, however often a broker delivers it.

local calls = need('calls')
local messages = {}

local COPIED, FINISHED = '+copied', 'finished'
local FINISHED_MS = 3600 * 1000

local function runs(marker, token)
  return marker == token or marker == token .. COPIED
end

-- Returns 'first', 'copy' if another delivery is running, or 'finished' if one has run it.
function messages.begin(shard, id, token, ttl, was_parked)
  local key = shard .. 'running:' .. id
  local marker = redis.call('GET', key)
  if marker == FINISHED then
    return FINISHED
  elseif marker and not runs(marker, token) then
    -- A parked message is deleted when it has run. Other copies need to be told.
    if not was_parked and string.sub(marker, -#COPIED) ~= COPIED then
      write('SET', key, marker .. COPIED, 'KEEPTTL')
    end
    return 'copy'
  elseif was_parked and redis.call('EXISTS', shard .. 'message:' .. id) == 0 then
    return FINISHED
  elseif not (was_parked or marker) then
    refuse_new_work()
  end
  write('SET', key, marker or token, 'PX', ttl)
  return 'first'
end

-- Returns whether the token still runs the message.
function messages.renew(shard, id, token, ttl)
  local key = shard .. 'running:' .. id
  return runs(redis.call('GET', key), token) and write('PEXPIRE', key, ttl) == 1
end

-- Deletes a parked message that was acknowledged, and any place that is still kept for it. Returns true.
function messages.forget(shard, id)
  local queue, key, waiter_id = calls.read_message(shard, id)
  if queue then
    local waiter = key ~= '' and need('waiters').read(open_record(shard, LOCK, key), waiter_id)
    calls.delete_message(shard, id, queue)
    if waiter and waiter.message == id then
      need('places').dismiss(shard, key, waiter_id, 'gone')
    end
  end
  return true
end

-- Ends a delivery. If it `ran` the message, then copies are dropped from now on, where there is
-- reason to expect one. A parked message that is still unacknowledged is hidden for `hide` ms.
-- Returns true.
function messages.finish(shard, id, token, ran, expect_copy, hide)
  local key = shard .. 'running:' .. id
  local marker = redis.call('GET', key)
  if not runs(marker, token) then
    return true
  end
  local queue = (ran or hide) and calls.read_message(shard, id)
  if queue and hide then
    write('ZADD', shard .. 'calls:' .. queue, NOW + hide, id)
  elseif ran and (expect_copy or queue or marker ~= token) then
    write('SET', key, FINISHED, 'PX', FINISHED_MS)
    return messages.forget(shard, id)
  end
  write('DEL', key)
  return true
end

-- Parks a message that stands in no line of this shard, to come due after `delay` ms. `token` is
-- the delivery that runs it, and ends here. Without one this is a copy, which is only run if the
-- delivery that is running now never finishes. Returns true.
function messages.store(shard, id, queue, job_id, token, delay)
  local body, key = calls.next_body(), shard .. 'running:' .. id
  local marker = redis.call('GET', key)
  if token and not runs(marker, token) and (marker or signed_before(token)) then
    return true -- the message has gone on without us
  elseif not token then
    if marker == FINISHED or redis.call('EXISTS', shard .. 'message:' .. id) == 1 then
      return true
    end
    refuse_new_work()
  end
  calls.store_message(shard, id, NOW + delay, queue, '', '', job_id, body)
  if token then
    write('DEL', key)
    sign(token)
  end
  return true
end

return messages
