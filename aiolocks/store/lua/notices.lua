-- Telling processes what has happened. A notice only makes things prompt, so it may be lost.
--
-- { 'grant', token, fence }           a present waiter has been given the lock
-- { 'turn', token }                   a rate has room for a present waiter, which has to ask again
-- { 'lost', token }                   a holder has been removed by force
-- { 'alarm', shard, ms }              a line of that shard will need a sweep by then
-- { 'ring', queue, shard }            a call is due
-- { 'call', queue, shard, message id, key, waiter id, job id, index of the body }
-- { 'overtaken', key, job, job id }   an ordered job has been passed over

local notices = {}

function notices.tell_caller(notice)
  own_notices[#own_notices + 1] = notice
end

function notices.broadcast(channel, notice)
  broadcasts[#broadcasts + 1] = { PREFIX .. channel, cjson.encode(notice) }
end

-- A token starts with the id of the caller that made it.
function notices.tell_owner(token, notice)
  local owner = string.sub(token, 1, #CALLER)
  if owner == CALLER then
    notices.tell_caller(notice)
  else
    notices.broadcast('process:' .. owner, notice)
  end
end

return notices
