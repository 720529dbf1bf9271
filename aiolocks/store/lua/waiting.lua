-- Entering and leaving a lock that is contended.

local calls, line, waiters = need('calls'), need('line'), need('waiters')
local waiting = {}

local BRIEF_MS = 50

local function lane_of(job)
  if job.patience then
    return waiters.ORDERED
  end
  return job.queue and string.sub(redis.sha1hex(job.queue), 1, 12) or waiters.HERE
end

local function position(lock, waiter)
  local ahead, earlier = 0, '(' .. digits(waiter.ticket)
  for lane in pairs(lock.line.lanes) do
    ahead = ahead + redis.call('ZCOUNT', waiters.lane_key(lock, lane), '-inf', earlier)
  end
  return ahead + 1
end

-- Takes the waiter's place, or comes back to it, and moves the line.
local function arrive(lock, token, ttl, limit, stay, ticket, job)
  waiters.open_line(lock)
  local id, lanes = job.id or token, lock.line.lanes
  local waiter = waiters.read(lock, id)
    or { id = id, lane = lane_of(job), ticket = tonumber(ticket) or next_number() }
  calls.hang_up(lock, waiter)
  waiter.token, waiter.deadline, waiter.process = token, NOW + stay, PROCESS
  waiter.ttl, waiter.limit, waiter.sending, waiter.note = ttl, limit, nil, nil
  waiter.job, waiter.job_id = job.name, job.job_id
  if waiter.lane == waiters.ORDERED then
    waiter.patience = job.patience or waiter.patience
    waiter.queue = job.stays_queued and job.queue or waiter.queue
  elseif not waiter.message then
    waiter.queue = nil
  end

  if waiters.end_turn(lock, id) then
    line.grant(lock, waiter)
    return waiter
  end
  waiters.write(lock, waiter)
  if not (waiter.holder and find_holder(lock, waiter.holder)) then
    waiters.stand(lock, waiter) -- unless it is a retry, and the last try still holds the lock
  end
  line.admit(lock, token)
  if lanes[waiter.lane] == waiters.LATE then
    local may_pass = has_room(lock, limit) and not lock.unfinished and not line.first_in_line(lock)
    if may_pass and not find_holder(lock, token) then
      waiters.step_out(lock, waiter)
      line.grant(lock, waiter)
    end
    lanes[waiter.lane] = waiters.ON_TIME
    line.admit(lock, token)
  end
  return waiter
end

-- The rest of locks.enter. Returns the new holder, or nil and how busy the lock is.
function waiting.enter(lock, token, ttl, limit, stay, ticket, job)
  local waiter = arrive(lock, token, ttl, limit, math.max(stay, 1), ticket, job)
  local holder = find_holder(lock, token)
  if holder then
    line.call_ahead(lock)
    return holder
  end
  local place, first = position(lock, waiter), lock.holders[1]
  local due = lock.line.due or line.next_due(lock) -- an alarm follows if it moves forward
  local busy = {
    digits(waiter.ticket), digits(next_number()), place, math.min(due - NOW, ttl),
    lock.line.brief or false, first and describe(first) or false,
    place == 1 and first ~= nil and first.limit == 1,
  }
  if stay == 0 then
    waiters.remove(lock, waiter)
    line.admit(lock)
  end
  return nil, busy
end

-- The holder has let the next in line, in its own process, start already. That was safe under the
-- holder's lease, so if that lease is gone, the heir has lost it.
local function bequeath(lock, holder, token, id, fence)
  local waiter = holder and waiters.read(lock, id)
  if waiter and waiter.token == token then
    waiters.step_out(lock, waiter)
    local heir = line.grant(lock, waiter)
    heir.fence, heir.since = tonumber(fence), NOW
  elseif not find_holder(lock, token) then
    notes[#notes + 1] = { 'lost', token }
  end
end

-- The rest of locks.release. `holder` is what the token held, if anything.
function waiting.leave(lock, token, holder, id, keep_place, heir)
  if heir then
    bequeath(lock, holder, unpack(heir))
  end
  local waiter = (not holder or holder.place) and waiters.read(lock, id or token)
  if waiter and (waiter.token == token or waiter.holder == token) then
    waiter.token = waiter.token ~= token and waiter.token or nil
    if waiter.token or (keep_place and waiter.lane == waiters.ORDERED) then
      waiters.write(lock, waiter)
      if holder then
        waiters.stand(lock, waiter)
      end
    else
      waiters.remove(lock, waiter)
    end
  end
  line.admit(lock)
  if holder and lock.line then
    lock.line.brief = age(holder) < BRIEF_MS
    line.call_ahead(lock)
  end
end

return waiting
