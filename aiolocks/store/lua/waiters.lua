-- The stored line of a lock, and the states of a waiter.
--
-- <shard>waiters:<key>        hash: waiter id -> MessagePack waiter
-- <shard>lane:<lane>:<key>    sorted set: waiter id -> ticket
--
-- The line is the lanes merged by ticket. Coroutines have one lane, ordered jobs another, and each
-- job queue one more, so that a queue whose workers are stopped can be passed as a whole.
--
-- The lock's record keeps the line's summary:
--   lanes    lane -> ON_TIME, or LATE once it has missed a turn
--   turns    { id, limit, ends, deadline } for each absent waiter that room is being kept for
--   limits   job name -> the limit that it last came with
--   due      its time in the index of due keys
--   order    see order.lua
--   brief    if the last hold was short, how many jobs to call ahead (true: one)
--
-- Every waiter has `id`, `lane`, `ticket` and `limit`, and a job also `job` and `job_id`. Its state
-- follows from its other fields, and only the functions under "Transitions" change those:
--
--   state    is                                          fields                    reached by
--   sending  an ordered job that is being sent           sending (a deadline)      reserve
--   queued   an ordered job on its way, or between tries                           confirm, requeue, unpark
--   present  a task that waits, and can be granted       token, deadline, ttl      arrive, stay
--   parked   a job that has left its worker slot         queue, message or note    park, depart
--   called   an absent job that has been sent for        called                    mark_called
--   running  an ordered job that holds the lock          holder (its token)        start
--
--   sending -> queued -> present -> running -> gone, or queued again for a retry
--                        present -> parked -> called -> present
--
-- A waiter that is not ordered begins as present, and is gone once it holds the lock.
-- Further fields: `process` is where it was last present, `patience` an ordered job's
-- order_timeout, `back_at` when its retry is due, and `note` the wake data of a job that stays in
-- its own queue.

local calls = need('calls')
local waiters = { HERE = 'here', ORDERED = 'ordered', ON_TIME = 1, LATE = 2 }

function waiters.key(lock)
  return lock.shard .. 'waiters:' .. lock.key
end

function waiters.lane_key(lock, lane)
  return lock.shard .. 'lane:' .. lane .. ':' .. lock.key
end

function waiters.dropped_key(lock, id)
  return lock.shard .. 'dropped:' .. id .. ':' .. lock.key
end

function waiters.was_dropped(lock, id)
  return redis.call('EXISTS', waiters.dropped_key(lock, id)) == 1
end

function waiters.lane_of(job)
  if job.order_timeout then
    return waiters.ORDERED
  end
  return job.queue and string.sub(redis.sha1hex(job.queue), 1, 12) or waiters.HERE
end

-- A waiter that cannot be decoded counts as gone, and is cleared away like a dead one.
function waiters.read(lock, id)
  local stored = lock.line and redis.call('HGET', waiters.key(lock), id)
  if stored then
    local ok, waiter = pcall(cmsgpack.unpack, stored)
    return ok and type(waiter) == 'table' and waiter.id == id and waiter or nil
  end
end

local function save(lock, waiter)
  write('HSET', waiters.key(lock), waiter.id, cmsgpack.pack(waiter))
  lock.changed = true
end

function waiters.is_running(lock, waiter)
  return waiter.holder ~= nil and find_holder(lock, waiter.holder) ~= nil
end

function waiters.state(lock, waiter)
  return waiter.token and 'present'
    or waiters.is_running(lock, waiter) and 'running'
    or waiter.sending and 'sending'
    or waiter.called and 'called'
    or (waiter.message or waiter.note) and 'parked'
    or 'queued'
end

-- An absent job may have been parked by code that has since been replaced, so the limit that its
-- job last came with goes before its own. That only decides when it is called.
function waiters.limit(lock, waiter)
  local latest = not waiter.token and (lock.line.limits or NONE)[waiter.job or '']
  if latest and lock.rate then
    return need('rates').updated(waiter.limit, latest)
  end
  return latest or waiter.limit
end

-- Lanes and turns

function waiters.stand(lock, waiter)
  write('ZADD', waiters.lane_key(lock, waiter.lane), digits(waiter.ticket), waiter.id)
  lock.line.lanes[waiter.lane] = lock.line.lanes[waiter.lane] or waiters.ON_TIME
  lock.changed = true
end

function waiters.step_out(lock, waiter)
  write('ZREM', waiters.lane_key(lock, waiter.lane), waiter.id)
  lock.changed = true
end

-- 0.1.0 reads only `deadline`, and overtakes an ordered job then, so it has the whole timeout.
function waiters.begin_turn(lock, waiter, ends)
  local turns, limit = lock.line.turns, waiters.limit(lock, waiter)
  local deadline = math.max(ends, waiter.sending or 0, NOW + (waiter.patience or 0))
  turns[#turns + 1] = { id = waiter.id, limit = limit, ends = ends, deadline = deadline }
  lock.strictest = lock.strictest and math.min(lock.strictest, limit)
end

function waiters.turn_ends(turn)
  return turn.ends or turn.deadline
end

function waiters.find_turn(lock, id)
  for index, turn in ipairs(lock.line.turns) do
    if turn.id == id then
      return turn, index
    end
  end
end

function waiters.end_turn(lock, id)
  local turn, index = waiters.find_turn(lock, id)
  return turn and table.remove(lock.line.turns, index)
end

-- Opening a line. Each key is read once here, so that a damaged one raises before any write.

local function check_lane(lock, lane)
  redis.call('ZCOUNT', waiters.lane_key(lock, lane), '0', '0')
end

function waiters.open_line(lock, lane)
  if not (lock.line and lock.line.lanes[lane]) then
    check_lane(lock, lane)
  end
  if not lock.line then
    redis.call('HLEN', waiters.key(lock))
    lock.line, lock.due_is_known = { lanes = {}, turns = {} }, true
  end
end

function waiters.reopen_line(lock, lapsed_holders)
  redis.call('HLEN', waiters.key(lock))
  for lane in pairs(lock.line.lanes) do
    check_lane(lock, lane)
  end
  -- An ordered job whose worker died comes back, so it is still first.
  for _, holder in ipairs(lapsed_holders or NONE) do
    local waiter = holder.place and waiters.read(lock, holder.place)
    if waiter then
      waiters.stand(lock, waiter)
    end
  end
end

-- Transitions

function waiters.reserve(lock, job, deadline)
  local waiter = {
    id = job.id, holder = job.id, lane = waiters.ORDERED, ticket = next_number(), limit = 1,
    job = job.name, job_id = job.job_id, queue = job.queue, patience = job.order_timeout,
    sending = deadline,
  }
  save(lock, waiter)
  waiters.stand(lock, waiter)
end

-- With a deadline, the send is still going on.
function waiters.confirm(lock, waiter, deadline)
  waiter.sending = deadline
  save(lock, waiter)
end

-- All that the waiter says now replaces what is stored, apart from its ticket.
function waiters.arrive(lock, waiter, token, ttl, limit, presence, job)
  local lane = waiters.lane_of(job)
  if waiter.lane and waiter.lane ~= lane then
    waiters.step_out(lock, waiter)
  end
  calls.hang_up(lock, waiter)
  waiter.lane, waiter.token, waiter.deadline, waiter.process = lane, token, NOW + presence, PROCESS
  waiter.ttl, waiter.limit, waiter.patience = ttl, limit, job.order_timeout
  waiter.job, waiter.job_id = job.name, job.job_id
  waiter.sending, waiter.note, waiter.called, waiter.back_at = nil, nil, nil, nil
  if lane == waiters.ORDERED and job.stays_queued then
    waiter.queue = job.queue -- so that it can be called between tries
  elseif not waiter.message then
    waiter.queue = nil
  end
  if job.name then
    lock.line.limits = lock.line.limits or {}
    lock.line.limits[job.name] = limit
  end
  save(lock, waiter)
end

function waiters.stay(lock, waiter, deadline)
  waiter.deadline = deadline
  save(lock, waiter)
end

function waiters.park(lock, waiter, queue, message, wake_data)
  waiter.token, waiter.deadline, waiter.ttl = nil, nil, nil
  waiter.queue, waiter.message, waiter.note = queue, message, wake_data
  save(lock, waiter)
end

-- It is no longer present, but keeps its place, which its last token may still give up.
function waiters.depart(lock, waiter)
  waiter.holder = waiters.is_running(lock, waiter) and waiter.holder or waiter.token
  waiter.token = nil
  save(lock, waiter)
end

-- A try has ended, and the job is first in its lane again.
function waiters.requeue(lock, waiter, due_in)
  waiter.back_at = due_in > 0 and NOW + due_in or nil
  save(lock, waiter)
  waiters.stand(lock, waiter)
end

-- Its parked message has gone back to a broker.
function waiters.unpark(lock, waiter)
  calls.hang_up(lock, waiter)
  waiter.queue, waiter.message, waiter.note, waiter.called = nil, nil, nil, nil
  waiter.process = nil -- it is on its way again, like a job that was just sent
  save(lock, waiter)
end

function waiters.mark_called(lock, waiter)
  waiter.called = true
  save(lock, waiter)
end

-- The waiter has left its lane and become `holder`.
function waiters.start(lock, waiter, holder)
  if waiter.lane ~= waiters.ORDERED then
    write('HDEL', waiters.key(lock), waiter.id)
    return
  end
  holder.place, waiter.holder, waiter.token = waiter.id, holder.token, nil
  if waiter.message then
    waiter.queue, waiter.message = nil, nil
  end
  save(lock, waiter)
end

function waiters.remove(lock, waiter)
  waiters.step_out(lock, waiter)
  waiters.end_turn(lock, waiter.id)
  calls.hang_up(lock, waiter)
  write('HDEL', waiters.key(lock), waiter.id)
  local order = lock.line.order
  if order and order.awaited and order.awaited.id == waiter.id then
    order.awaited = nil
  end
  if lock.line.lanes[waiter.lane] then
    lock.line.lanes[waiter.lane] = waiters.ON_TIME -- or its new head would never be called
  end
end

return waiters
