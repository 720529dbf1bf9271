-- Taking, keeping and giving up a lock.

local BRIEF_MS = 50

local function open_line(lock)
  if not lock.line then
    lock.line, lock.due_is_known = { lanes = {}, turns = {} }, true
  end
end

local function lane_of(job)
  if job.patience then
    return ORDERED
  end
  return job.queue and string.sub(redis.sha1hex(job.queue), 1, 12) or HERE
end

local function position(lock, waiter)
  local ahead = 0
  for lane in pairs(lock.line.lanes) do
    ahead = ahead + redis.call('ZCOUNT', lane_key(lock, lane), '-inf', '(' .. digits(waiter.ticket))
  end
  return ahead + 1
end

-- Takes the waiter's place, or comes back to it, and moves the line.
local function arrive(lock, token, ttl, limit, stay, ticket, job)
  open_line(lock)
  local id, lanes = job.id or token, lock.line.lanes
  local waiter = read_waiter(lock, id)
    or { id = id, lane = lane_of(job), ticket = tonumber(ticket) or next_number() }
  hang_up(lock, waiter)
  waiter.token, waiter.deadline, waiter.process = token, NOW + stay, PROCESS
  waiter.ttl, waiter.limit, waiter.sending, waiter.note = ttl, limit, nil, nil
  waiter.job, waiter.job_id = job.name, job.job_id
  if waiter.lane == ORDERED then
    waiter.patience = job.patience or waiter.patience
    waiter.queue = job.stays_queued and job.queue or waiter.queue
  elseif not waiter.message then
    waiter.queue = nil
  end

  if end_turn(lock, id) then
    grant(lock, waiter)
    return waiter
  end
  write_waiter(lock, waiter)
  if not (waiter.holder and find_holder(lock, waiter.holder)) then
    stand(lock, waiter) -- unless this is a retry, and the try before it still holds the lock
  end
  admit(lock, token)
  if lanes[waiter.lane] == LATE then
    local may_pass = has_room(lock, limit) and not lock.unfinished and not first_in_line(lock)
    if may_pass and not find_holder(lock, token) then
      step_out(lock, waiter)
      grant(lock, waiter)
    end
    lanes[waiter.lane] = ON_TIME
    admit(lock, token)
  end
  return waiter
end

-- Tries the lock, and otherwise stands in line for `stay` ms (0: not at all). A waiter repeats
-- this to stay present. Its `ticket` gets the old place back, even from a server that forgot it.
--
-- job:     false, or { id, name, job_id, queue, patience, stays_queued }
-- Returns: the fence, or { ticket, now in µs, position, ms until due, holds are brief, holder }
function ops.enter(shard, key, token, ttl, limit, stay, ticket, job)
  local lock = open_lock(shard, key)
  job = job or {}
  local holder = find_holder(lock, token)
  if not holder and not lock.line and not job.patience and has_room(lock, limit) then
    return digits(hold(lock, {
      token = token, deadline = NOW + ttl, ttl = ttl, limit = limit,
      process = PROCESS, job = job.name, job_id = job.job_id,
    }).fence)
  end

  local waiter = not holder and arrive(lock, token, ttl, limit, math.max(stay, 1), ticket, job)
  holder = find_holder(lock, token)
  if holder then
    holder.deadline, lock.changed = NOW + ttl, true
    call_ahead(lock)
    return digits(holder.fence)
  end
  local busy = {
    digits(waiter.ticket), digits(next_number()), position(lock, waiter),
    math.min(next_due(lock) - NOW, ttl), lock.line.brief or false,
    lock.holders[1] and describe(lock.holders[1]) or false,
  }
  if stay == 0 then
    remove_waiter(lock, waiter)
    admit(lock)
  end
  return busy
end

-- Gives a holder `ttl` ms: exactly, or at least. Returns whether it still held the lock.
function ops.renew(shard, key, token, ttl, exactly)
  local lock = open_lock(shard, key)
  local holder = find_holder(lock, token)
  if holder then
    holder.deadline = exactly and NOW + ttl or math.max(holder.deadline, NOW + ttl)
    lock.changed = true
  end
  return holder ~= nil
end

-- Gives up whatever `token` has: the lock, or its place in line. An ordered job that will run
-- again keeps its place. Returns whether the token held the lock.
function ops.release(shard, key, token, receipt, id, keep_place)
  local lock = open_lock(shard, key)
  local holder = drop_holder(lock, token)
  if lock.line then
    local waiter = (not holder or holder.place) and read_waiter(lock, id or token)
    if waiter and (waiter.token == token or waiter.holder == token) then
      waiter.token = waiter.token ~= token and waiter.token or nil
      if waiter.token or (keep_place and waiter.lane == ORDERED) then
        write_waiter(lock, waiter)
        if holder then
          stand(lock, waiter)
        end
      else
        remove_waiter(lock, waiter)
      end
    end
    admit(lock)
    if holder then
      lock.line.brief = NOW - holder.fence / 1000 < BRIEF_MS
      call_ahead(lock)
    end
  end
  if holder then
    return sign(receipt)
  end
  return signed_before(receipt)
end
