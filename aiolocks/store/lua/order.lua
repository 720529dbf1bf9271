-- How long the ordered jobs of a line wait for one of them that is absent.
--
-- <shard>awaiting:<queue>   sorted set: key -> when a worker of that queue should next tend it
--
-- An absent ordered job gets a turn like any other. If it misses that, others may pass it, but later
-- ordered jobs go on waiting. Their order_timeout runs on a clock of the line's own, which moves only
-- while the first is awaited and a worker is up. The lock's record has, as `line.order`:
--
--   clock     that time, in ms
--   marks     { ticket, clock } for the latest job that had reached a worker by then. A missing job's
--             timeout runs from the first mark behind it, so any number of them cost one timeout.
--   timeout, queue   of the job that last reached a worker
--   awaited   { id, holder, clock, at, ticked, missed } for the absent job whose turn has come
--   tended    the queue whose index above it was last put in
--   forget    a ticket below which jobs that have never come are given up

local notices, waiters = need('notices'), need('waiters')
local order = {}

local FORGET_MS = 7 * 24 * 3600 * 1000
local TEND_EVERY_MS, LONGEST_TICK_MS, MARKS_PER_TIMEOUT = 1000, 3000, 64

local function state_of(lock)
  lock.line.order = lock.line.order or { clock = 0, marks = {} }
  return lock.line.order
end

local function mark_behind(state, ticket)
  for _, mark in ipairs(state.marks) do
    if mark.ticket > ticket then
      return mark
    end
  end
end

-- The holder tells one try from the next, even if it was 0.1.0 that started the last.
local function is_awaited(state, waiter)
  local awaited = state and state.awaited
  return awaited ~= nil and awaited.id == waiter.id and awaited.holder == waiter.holder
end

local function tick(state, longest)
  local awaited = state.awaited
  if awaited then
    state.clock, awaited.ticked = state.clock + math.min(NOW - awaited.ticked, longest), NOW
  end
end

-- The ms of order_timeout that an absent job has left, or nil if it is not running.
function order.time_left(lock, waiter)
  local state = lock.line.order
  local mark = state and not waiter.sending and mark_behind(state, waiter.ticket)
  if not mark then
    return nil
  end
  local since = mark.clock
  if waiter.process then -- it has been to a worker, so it is only missed once its own turn has come
    if not is_awaited(state, waiter) then
      return nil
    end
    since = math.max(since, state.awaited.clock)
  end
  return since + state.timeout - state.clock
end

function order.stop_tending(lock, state)
  if state.tended then
    pcall(write, 'ZREM', lock.shard .. 'awaiting:' .. state.tended, lock.key)
  end
end

-- Has a worker of the waiting jobs' queue keep the clock going.
local function ask_for_tending(lock, waiter)
  local state, left = lock.line.order, order.time_left(lock, waiter)
  if left and state.queue then
    local due = state.awaited.ticked + math.min(left, TEND_EVERY_MS)
    if state.tended ~= state.queue then
      order.stop_tending(lock, state)
    end
    pcall(write, 'ZADD', lock.shard .. 'awaiting:' .. state.queue, due, lock.key)
    state.tended = state.queue
  end
end

function order.overtake(lock, waiter)
  notices.tell_caller({ 'overtaken', lock.key, waiter.job, waiter.job_id })
  waiters.remove(lock, waiter)
end

function order.arrived(lock, waiter, job, presence)
  local state = state_of(lock)
  if not state.marks[1] then
    tick(state, 0)
  elseif not job.queue then -- no worker tends the line, so the job's own heartbeats do
    tick(state, presence)
  end
  state.timeout, state.queue = job.order_timeout, job.queue
  local last = state.marks[#state.marks]
  if not last or waiter.ticket > last.ticket then
    -- Marks are rounded up to a grid, which keeps them few and never shortens a timeout.
    local step = state.timeout / MARKS_PER_TIMEOUT
    local untended = state.awaited and math.min(NOW - state.awaited.ticked, LONGEST_TICK_MS) or 0
    local rounded = math.ceil((state.clock + untended) / step) * step
    rounded = math.max(rounded, last and last.clock or 0)
    local index = #state.marks + (last and last.clock == rounded and 0 or 1)
    state.marks[index] = { ticket = waiter.ticket, clock = rounded }
  end
  if state.awaited and state.awaited.id == waiter.id then
    state.awaited = nil
  end
end

function order.await(lock, waiter)
  local state = state_of(lock)
  if not is_awaited(state, waiter) then
    state.awaited = {
      id = waiter.id, holder = waiter.holder, clock = state.clock, at = NOW, ticked = NOW,
    }
  end
  return state.awaited
end

function order.miss_turn(lock, waiter)
  order.await(lock, waiter).missed = true
  waiters.stand(lock, waiter)
end

function order.has_missed_turn(lock, waiter)
  local state = lock.line.order
  return is_awaited(state, waiter) and state.awaited.missed == true and not waiter.token
end

-- Whether the first of the ordered lane, which is absent, has been waited for long enough.
function order.is_overdue(lock, waiter)
  local state = state_of(lock)
  while state.marks[1] and state.marks[1].ticket <= waiter.ticket do
    table.remove(state.marks, 1)
  end
  if order.has_missed_turn(lock, waiter) and NOW >= state.awaited.at + FORGET_MS then
    state.forget = (NOW - FORGET_MS) * 1000
    return true
  end
  return (waiter.sending or math.huge) <= NOW -- its sender has died
    or (not waiter.process and waiter.ticket < (state.forget or 0))
    or (order.time_left(lock, waiter) or 1) <= 0
end

-- The others pass the first of the ordered lane. Returns when it needs a look even with no worker.
function order.pass_by(lock, waiter)
  ask_for_tending(lock, waiter)
  return waiter.sending or lock.line.order.awaited.at + FORGET_MS
end

-- Moves the clocks of the lines that wait on behalf of this queue. The worker has been up for
-- `up_for` ms, and no time before that counts. Returns the ms until the next is due, or false.
function order.tend(shard, queue, up_for)
  return need('line').work_off(shard, 'awaiting:' .. queue, function(lock)
    tick(state_of(lock), math.min(up_for, LONGEST_TICK_MS))
  end)
end

return order
