-- Entering and leaving a lock that is contended.

local line, waiters = need('line'), need('waiters')
local waiting = {}

local function position(lock, waiter)
  local ahead, earlier = 0, '(' .. digits(waiter.ticket)
  for lane in pairs(lock.line.lanes) do
    ahead = ahead + redis.call('ZCOUNT', waiters.lane_key(lock, lane), '-inf', earlier)
  end
  return ahead + 1
end

-- Takes the waiter's place, or comes back to it, and moves the line.
local function arrive(lock, token, ttl, limit, presence, ticket, job)
  local id = job.id or token
  local waiter = waiters.read(lock, id)
  if not (waiter or ticket or job.resumed) then
    refuse_new_work()
  end
  waiters.open_line(lock, waiters.lane_of(job))
  waiter = waiter or { id = id, ticket = tonumber(ticket) or next_number() }
  waiters.arrive(lock, waiter, token, ttl, limit, presence, job)
  if waiter.lane == waiters.ORDERED then
    need('order').arrived(lock, waiter, job, presence)
  end

  -- Its turn was given under the stored limit, and it may have come back with a lower one.
  if waiters.end_turn(lock, id) and has_room(lock, limit) then
    line.grant(lock, waiter)
  elseif not waiters.is_running(lock, waiter) then -- a retry may come before the last try has ended
    waiters.stand(lock, waiter)
  end
  line.admit(lock, token)
  if lock.line.lanes[waiter.lane] == waiters.LATE then
    -- Its queue is served again. It may use room that nobody on time wants, and then its lane moves.
    local may_pass = has_room(lock, limit) and not lock.unfinished and not line.first_in_line(lock)
    if may_pass and not (find_holder(lock, token) or lock.charged == token) then
      waiters.step_out(lock, waiter)
      line.grant(lock, waiter)
    end
    lock.line.lanes[waiter.lane] = waiters.ON_TIME
    line.admit(lock, token)
  end
  return waiter
end

-- The rest of locks.enter. Returns the new holder. Otherwise it returns nil, and then false if the
-- caller has to ask again, or
--   { ticket, a fresh fence, position, ms until the line is due, line.wanted_ahead,
--     the first holder or false, for a rate the ms until there should be room }
function waiting.enter(lock, token, ttl, limit, presence, ticket, job)
  local waiter = arrive(lock, token, ttl, limit, math.max(presence, 1), ticket, job)
  local holder = find_holder(lock, token)
  if holder or lock.charged == token then
    line.call_ahead(lock)
    return holder
  end
  local first = lock.holders[1]
  local due = lock.line.due or line.next_due(lock) -- an alarm follows if it moves forward
  local ahead = position(lock, waiter)
  local busy = {
    digits(waiter.ticket), digits(next_number()), ahead, math.min(due - NOW, ttl),
    line.wanted_ahead(lock), first and describe(first) or false,
    lock.rate and need('rates').ready_at(lock, limit, ahead, true) - NOW or false,
  }
  if presence == 0 then
    busy = not lock.unfinished and busy -- those ahead may all turn out to be dead
    waiters.remove(lock, waiter)
    line.admit(lock)
  end
  return nil, busy
end

-- Keeps a waiter present for `presence` ms more. Returns false if it no longer waits.
function waiting.stay(shard, key, token, id, presence)
  local lock = open_record(shard, LOCK, key)
  local waiter = waiters.read(lock, id)
  if not waiter or waiter.token ~= token then
    return false
  end
  waiters.stay(lock, waiter, NOW + presence)
  line.admit(lock)
  return true
end

-- The rest of locks.release. `holder` is what the token held, if anything.
function waiting.leave(lock, token, holder, id, back_in)
  local waiter = (not holder or holder.place) and waiters.read(lock, id)
  if waiter and (waiter.token == token or waiter.holder == token) then
    local next_try_is_here = waiter.token ~= nil and waiter.token ~= token
    if not (next_try_is_here or (back_in and waiter.lane == waiters.ORDERED)) then
      waiters.remove(lock, waiter)
    elseif holder then
      waiters.requeue(lock, waiter, back_in or 0)
    elseif not next_try_is_here then
      waiters.depart(lock, waiter)
    end
  end
  line.admit(lock)
  if holder then
    line.note_hold(lock, age(holder))
    line.call_ahead(lock)
  end
end

return waiting
