-- Taking, keeping and giving up a lock.

local locks = {}

-- Tries the lock, and otherwise stands in line for `presence` ms (0: not at all). A waiter repeats
-- this to stay present. Its `ticket` gets the old place back, even from a server that forgot it.
--
-- job:     { id, name, job_id, queue, order_timeout, stays_queued, resumed }, each optional
-- Returns: the fence, 'dropped' if an operator has cancelled the job, or what waiting.enter says
function locks.enter(shard, key, token, ttl, limit, presence, ticket, job)
  local lock = open_record(shard, LOCK, key)
  local holder, busy = find_holder(lock, token), nil
  job = job or NONE
  local was_in_line = job.job_id and (ticket or job.order_timeout) and not holder
  if was_in_line and need('waiters').was_dropped(lock, job.id) then
    return 'dropped'
  end
  if not holder and not lock.line and not job.order_timeout and has_room(lock, limit) then
    if not (ticket or job.resumed) then
      refuse_new_work()
    end
    holder = hold(lock, token, NOW + ttl, ttl, limit, PROCESS, job.name, job.job_id)
  elseif not holder then
    holder, busy = need('waiting').enter(lock, token, ttl, limit, presence, ticket, job)
  end
  if not holder then
    return busy
  end
  holder.deadline, lock.changed = NOW + ttl, true
  return digits(holder.fence)
end

-- Gives a holder `ttl` ms: exactly, or at least. Returns whether it still held the lock.
function locks.renew(shard, key, token, ttl, exactly)
  local lock = open_record(shard, LOCK, key)
  local holder = find_holder(lock, token)
  if holder then
    holder.deadline = exactly and NOW + ttl or math.max(holder.deadline, NOW + ttl)
    lock.changed = true
  end
  return holder ~= nil
end

-- Gives up whatever `token` has: the lock, or its place in line as the waiter `id`. An ordered
-- job that will be `back_in` so many ms stays in line. Returns whether the token held the lock.
function locks.release(shard, key, token, receipt, id, back_in)
  local lock = open_record(shard, LOCK, key)
  local holder = drop_holder(lock, token)
  if lock.line then
    need('waiting').leave(lock, token, holder, id or token, back_in)
  end
  if holder then
    return sign(receipt)
  end
  return signed_before(receipt)
end

return locks
