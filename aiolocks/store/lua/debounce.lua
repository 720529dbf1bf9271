-- Which of a key's dispatches runs, and when. A lock of the same name keeps the runs apart.
--
-- <shard>debounce:<key>   hash: dispatch id -> its number, for each that has not ended,
--                         and '' -> MessagePack state
--
-- A dispatch draws its number before it is sent, and counts only once it is known to have been.
--   latest, job_id   the highest number that has been sent, and its job
--   arrived          the highest that has reached a worker
--   first, last      when the first and the last dispatch since the last start were sent
--   cut              once max_delay is over: the latest dispatch as of then. Under a steady stream
--                    every job has a successor by the time it arrives, so this one runs regardless.
--   started          the token of the pick-up that was last told to start

local debounce = {}

local KEPT_MS = '604800000' -- a week, for dispatches that are lost on their way
local LOOK_BACK = 8

local function open(shard, key, id)
  local name = shard .. 'debounce:' .. key
  local stored = redis.call('HGET', name, '')
  local state = stored and cmsgpack.unpack(stored) or { latest = 0, arrived = 0 }
  return name, state, tonumber(redis.call('HGET', name, id))
end

local function save(name, state, id, number)
  write('HSET', name, '', cmsgpack.pack(state), id, digits(number))
  write('PEXPIRE', name, KEPT_MS)
end

local function count_as_sent(state, number, job_id)
  if number > state.latest then
    state.latest, state.job_id = number, job_id
    state.first, state.last = state.first or NOW, NOW
  end
end

local function is_superseded(state, number)
  return number ~= state.cut and number < math.max(state.arrived, state.cut or state.latest)
end

-- Superseded jobs that are parked at the lock come back now, to end. If each waited for its turn,
-- a stream of dispatches could lengthen the line faster than it moves.
local function call_superseded(lock, name, state)
  local line, waiters = need('line'), need('waiters')
  for lane in pairs(lock.line.lanes) do
    for _, id in ipairs(redis.call('ZRANGE', waiters.lane_key(lock, lane), -LOOK_BACK, -1)) do
      local waiter, number = waiters.read(lock, id), tonumber(redis.call('HGET', name, id))
      if waiter and not waiter.token and number and is_superseded(state, number) then
        line.call(lock, waiter)
      end
    end
  end
end

-- The dispatch is about to be sent. Returns true.
function debounce.announce(shard, key, id)
  local name, state, number = open(shard, key, id)
  if not number then
    refuse_new_work()
    save(name, state, id, next_number())
  end
  return true
end

-- It has been. Returns true.
function debounce.confirm(shard, key, id, job_id)
  local name, state, number = open(shard, key, id)
  if number then
    count_as_sent(state, number, job_id)
    save(name, state, id, number)
  end
  return true
end

-- Asked when the job is picked up, and again with the pick-up's `token` once it holds its leases.
-- `is_new`: it was sent unannounced. Returns the ms that it has to wait, or { the job id that
-- supersedes it }.
function debounce.check(shard, key, id, job_id, quiet, max_delay, is_new, token)
  local name, state, number = open(shard, key, id)
  if token and state.started == token then
    return 0 -- a repeat
  end
  local lock = not token and open_record(shard, LOCK, key)
  local is_running = lock and lock.holders[1] ~= nil
  -- One that Redis has forgotten is older than any that it knows.
  number = number or is_new and next_number() or 0
  count_as_sent(state, number, job_id)
  state.arrived = math.max(state.arrived, number)
  local ready = state.first and math.min(state.last + quiet, state.first + max_delay) or NOW
  if state.first and NOW >= state.first + max_delay and not is_running then
    state.cut = state.cut or state.latest
  end
  local superseded = is_superseded(state, number)
  if token and not superseded and ready <= NOW then
    state.started, state.cut, state.first = token, nil, number < state.latest and NOW or nil
  end
  save(name, state, id, number)
  if lock and lock.line then
    call_superseded(lock, name, state)
  end
  return superseded and { state.job_id } or math.max(ready - NOW, 0)
end

-- The dispatch has ended, or was never sent. Returns true.
function debounce.forget(shard, key, id)
  local name, state, number = open(shard, key, id)
  if number and number == state.cut then -- it never started, so another has to take its place
    state.cut = nil
    save(name, state, id, number)
  end
  write('HDEL', name, id)
  if redis.call('HLEN', name) == 1 then
    write('DEL', name)
  end
  return true
end

return debounce
