-- Taking, keeping and giving up a lock.

local locks = {}

-- Tries the lock, and otherwise stands in line for `stay` ms (0: not at all). A waiter repeats
-- this to stay present. Its `ticket` gets the old place back, even from a server that forgot it.
--
-- job:     { id, name, job_id, queue, patience, stays_queued }
-- Returns: the fence, or { ticket, a fresh fence, position, ms until due, whether holds are brief,
--          the first holder, whether the waiter is that holder's sole heir }
function locks.enter(shard, key, token, ttl, limit, stay, ticket, job)
  local lock = open_lock(shard, key)
  local holder, busy = find_holder(lock, token), nil
  job = job or NONE
  if not holder and not lock.line and not job.patience and has_room(lock, limit) then
    holder = hold(lock, token, NOW + ttl, ttl, limit, PROCESS, job.name, job.job_id)
  elseif not holder then
    holder, busy = need('waiting').enter(lock, token, ttl, limit, stay, ticket, job)
  end
  if holder then
    holder.deadline, lock.changed = NOW + ttl, true
  end
  return busy or digits(holder.fence)
end

-- Gives a holder `ttl` ms: exactly, or at least. Returns whether it still held the lock.
function locks.renew(shard, key, token, ttl, exactly)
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
--
-- heir: false, or { token, waiter id, fence }
function locks.release(shard, key, token, receipt, id, keep_place, heir)
  local lock = open_lock(shard, key)
  local holder = drop_holder(lock, token)
  if lock.line or heir then
    need('waiting').leave(lock, token, holder, id, keep_place, heir)
  end
  if holder then
    return sign(receipt)
  end
  return signed_before(receipt)
end

return locks
