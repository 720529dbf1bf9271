-- Claims of unique jobs: a record with one holder, the dispatch, and no line. The holder's
-- `keeper` field is its owner, who answers for it now:
-- 'sending', 'queued', 'returned' (to its queue, by a worker), or the token of a running delivery.

local claims = {}

-- Claims the key if it is free, or held by this dispatch or by the one that it `replaces`.
-- Returns true, or { holder, owner, queue }.
function claims.claim(shard, key, job, owner, ttl, replaces)
  local claim = open_record(shard, CLAIM, key)
  local holder = claim.holders[1]
  if holder and holder.token ~= job.id and holder.token ~= replaces then
    return { describe(holder), holder.keeper, holder.queue or false }
  elseif not (holder or job.resumed) then
    refuse_new_work()
  end
  claim.changed = true
  claim.holders[1] = {
    token = job.id, fence = holder and holder.token == job.id and holder.fence or next_number(),
    deadline = NOW + ttl, keeper = owner, process = PROCESS,
    job = job.name, job_id = job.job_id, queue = job.queue,
  }
  return true
end

-- Passes the claim to `owner` for `ttl` ms (false: those that it has left), or with 0 frees it.
-- Nothing happens if it has gone on
-- from the `expected` owner (false: any), as when a retry starts before the try that sent it ends.
-- Returns true.
function claims.pass_claim(shard, key, id, expected, owner, ttl)
  local claim = open_record(shard, CLAIM, key)
  local holder = find_holder(claim, id)
  if holder and (not expected or holder.keeper == expected) then
    holder.keeper, holder.deadline = owner, ttl and NOW + ttl or holder.deadline
    claim.holders[1], claim.changed = ttl ~= 0 and holder or nil, true
  end
  return true
end

return claims
