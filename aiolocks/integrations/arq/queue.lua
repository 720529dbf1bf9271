-- Changes to ARQ's own keys, which may be on another server than the locks.
--
-- ARGV: operation, job id, the worker's clock in ms, then the operation's own arguments.
-- ARQ does not run on a cluster, so only one queue is declared as a key.

local QUEUE, ID, NOW = KEYS[1], ARGV[2], tonumber(ARGV[3])
local PAYLOAD, IN_PROGRESS = 'arq:job:', 'arq:in-progress:'
local TRIES, RESULT, ABORTS = 'arq:retry:', 'arq:result:', 'arq:abort'
local TRIES_KEPT_S = 88400
local ABORTED_SCORE = '1'

local ops = {}

-- A job's in-progress marker holds the `token` of the call that set it, so that the same call can
-- be made again after a lost reply.
local function is_running(id, token)
  local marker = redis.call('GET', IN_PROGRESS .. id)
  return marker and marker ~= token
end

local function mark(id, token, lasts)
  redis.call('PSETEX', IN_PROGRESS .. id, lasts, token)
end

-- What ARQ's `enqueue_job` writes.
local function enqueue(queue, id, score, expiry, payload)
  if redis.call('EXISTS', PAYLOAD .. id, RESULT .. id) > 0 then
    return 0
  end
  if tonumber(score) <= NOW then
    -- Several sends fit in a millisecond, and equal scores would run in the order of their ids.
    -- Workers may have taken the first of them, so counting once would not get behind the last.
    local ties = 0
    repeat
      local behind = redis.call('ZCOUNT', queue, score - 1 + ties / 1024, '(' .. score)
      ties = ties + behind
    until behind == 0
    score = score - 1 + math.min(ties, 1023) / 1024
  end
  redis.call('PSETEX', PAYLOAD .. id, expiry, payload)
  redis.call('ZADD', queue, score, id)
  return 1
end

-- Takes five arguments for each job, and returns for each 1, 0 if its id is in use, or an error.
-- It is not safe to repeat.
function ops.enqueue(...)
  local jobs, results = { ... }, {}
  if #jobs == 5 then
    return { enqueue(...) } -- Sentinel's pool leaves a demoted server only if a whole call fails
  end
  for first = 1, #jobs, 5 do
    local _, result = pcall(enqueue, unpack(jobs, first, first + 4))
    results[#results + 1] = type(result) == 'string' and { err = result } or result
  end
  return results
end

function ops.rewrite(payload)
  if payload ~= '' then
    redis.call('SET', PAYLOAD .. ID, payload, 'XX', 'KEEPTTL')
  end
  return 1
end

-- Moves a blocked job to `score` and gives its try back.
function ops.put_back(score, tries, payload, expiry, can_abort)
  local aborted = redis.call('ZSCORE', QUEUE, ID) == ABORTED_SCORE
    or redis.call('ZSCORE', ABORTS, ID)
  if not (aborted and can_abort == '1') then
    redis.call('ZADD', QUEUE, 'XX', score, ID)
  end
  redis.call('SET', TRIES .. ID, tries, 'EX', TRIES_KEPT_S)
  ops.rewrite(payload)
  if redis.call('PTTL', PAYLOAD .. ID) < tonumber(expiry) then
    redis.call('PEXPIRE', PAYLOAD .. ID, expiry)
  end
  return 1
end

-- Returns 'running', 'gone', 'later' or 'due'. With a `token`, a job that is due is marked as
-- running and its score is returned. Only a job that still has the score that it was parked with is
-- brought forward: any other delay is the user's.
function ops.wake(parked_score, token, lasts)
  if is_running(ID, token) then
    return 'running'
  end
  local score = tonumber(redis.call('ZSCORE', QUEUE, ID))
  if score and score == tonumber(parked_score) then
    score = math.min(score, NOW)
    redis.call('ZADD', QUEUE, score, ID)
  end
  if not score or redis.call('EXISTS', PAYLOAD .. ID) == 0 then
    return 'gone'
  elseif token and score <= NOW then
    mark(ID, token, lasts)
    return score
  end
  return score <= NOW and 'due' or 'later'
end

-- Returns 1 if the job will not run to its end.
function ops.has_lost()
  local queued = redis.call('ZSCORE', QUEUE, ID) and redis.call('EXISTS', PAYLOAD .. ID) == 1
  return (not queued or redis.call('ZSCORE', ABORTS, ID)) and 1 or 0
end

-- A marker's time left tells its age. Returns 1 if it was deleted.
function ops.unmark_if_below(time_left)
  local left = redis.call('PTTL', IN_PROGRESS .. ID)
  return left >= 0 and left <= tonumber(time_left) and redis.call('DEL', IN_PROGRESS .. ID) or 0
end

-- Marks the first jobs that are due and that nobody has started. Returns { id, score } for each.
function ops.mark_due(most, look_at, token, lasts)
  local marked = {}
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', QUEUE, '-inf', NOW, 'LIMIT', 0, look_at)) do
    if #marked < tonumber(most) and not is_running(id, token) then
      mark(id, token, lasts)
      marked[#marked + 1] = { id, tonumber(redis.call('ZSCORE', QUEUE, id)) }
    end
  end
  return marked
end

return ops[ARGV[1]](unpack(ARGV, 4))
