-- The line of a lock: who is next, and what happens when there is room.
--
-- <shard>waiters:<key>        hash: waiter id -> MessagePack waiter
-- <shard>lane:<lane>:<key>    sorted set: waiter id -> ticket
--
-- The line is the lanes merged by ticket. Each job queue has a lane of its own, so that one whose
-- workers are stopped can be passed as a whole. A waiter with a token is present, until its
-- deadline, and is granted the lock. An absent one is called, and a turn keeps its room.

local TURN_MS = 2000
local ON_TIME, LATE = 1, 2

local function lane_key(lock, lane)
  return lock.shard .. 'lane:' .. lane .. ':' .. lock.key
end

local function read_waiter(lock, id)
  local stored = lock.line and redis.call('HGET', waiters_key(lock), id)
  return stored and cmsgpack.unpack(stored)
end

local function write_waiter(lock, waiter)
  redis.call('HSET', waiters_key(lock), waiter.id, cmsgpack.pack(waiter))
  lock.changed = true
end

local function stand(lock, waiter)
  redis.call('ZADD', lane_key(lock, waiter.lane), digits(waiter.ticket), waiter.id)
  lock.line.lanes[waiter.lane] = lock.line.lanes[waiter.lane] or ON_TIME
  lock.changed = true
end

local function step_out(lock, waiter)
  redis.call('ZREM', lane_key(lock, waiter.lane), waiter.id)
  lock.changed = true
end

local function find_turn(lock, id)
  for index, turn in ipairs(lock.line.turns) do
    if turn.id == id then
      return turn, index
    end
  end
end

local function end_turn(lock, id)
  local turn, index = find_turn(lock, id)
  return turn and table.remove(lock.line.turns, index)
end

local function remove_waiter(lock, waiter)
  step_out(lock, waiter)
  end_turn(lock, waiter.id)
  hang_up(lock, waiter)
  redis.call('HDEL', waiters_key(lock), waiter.id)
  if lock.line.lanes[waiter.lane] then
    lock.line.lanes[waiter.lane] = ON_TIME -- or its new head would never be called
  end
end

local function call(lock, waiter)
  if waiter.queue and not waiter.called and not waiter.sending then
    call_job(lock, waiter)
    write_waiter(lock, waiter)
  end
end

local function overtake(lock, waiter)
  notes[#notes + 1] = { 'overtaken', lock.key, waiter.job, waiter.job_id }
  remove_waiter(lock, waiter)
end

local function open_lock(shard, key)
  local lock, lapsed = open_record(shard, LOCK, key)
  for _, holder in ipairs(lapsed or {}) do
    -- An ordered job whose worker died comes back, so it is still first.
    local waiter = holder.place and read_waiter(lock, holder.place)
    if waiter then
      stand(lock, waiter)
    end
  end
  return lock
end

-- The first waiter of a lane, once the dead are cleared away.
local function head(lock, lane)
  while true do
    local id = redis.call('ZRANGE', lane_key(lock, lane), 0, 0)[1]
    if not id then
      lock.line.lanes[lane] = nil
      return nil
    end
    local waiter = read_waiter(lock, id)
    if waiter and (not waiter.token or waiter.deadline > NOW) then
      return waiter
    elseif waiter and (waiter.queue or lane == ORDERED) then
      waiter.token = nil
      write_waiter(lock, waiter)
      return waiter
    elseif budget <= 0 then
      lock.unfinished, lock.changed = true, true
      return nil
    end
    budget = budget - 1
    remove_waiter(lock, waiter or { id = id, lane = lane })
  end
end

local function first_in_line(lock)
  local first
  for lane, state in pairs(lock.line.lanes) do
    local waiter = state == ON_TIME and head(lock, lane)
    if waiter and (not first or waiter.ticket < first.ticket) then
      first = waiter
    end
  end
  return not lock.unfinished and first or nil
end

-- The strictest limit among the newcomer, the holders and those whose turn it is decides.
local function has_room(lock, limit)
  local taken = #lock.holders
  for _, holder in ipairs(lock.holders) do
    limit = math.min(limit, holder.limit)
  end
  if lock.line then
    taken = taken + #lock.line.turns
    for _, turn in ipairs(lock.line.turns) do
      limit = math.min(limit, turn.limit)
    end
  end
  return taken < limit
end

local function hold(lock, holder)
  holder.fence = next_number()
  lock.holders[#lock.holders + 1] = holder
  lock.changed = true
  return holder
end

-- The lease ends when the waiter's presence would have, so dead waiters cost one ttl in all.
local function grant(lock, waiter)
  local holder = hold(lock, {
    token = waiter.token, deadline = waiter.deadline, ttl = waiter.ttl, limit = waiter.limit,
    process = waiter.process, job = waiter.job, job_id = waiter.job_id,
  })
  if waiter.lane == ORDERED then
    holder.place = waiter.id
    waiter.holder, waiter.token, waiter.note = waiter.token, nil, nil
    if waiter.message then
      waiter.queue, waiter.message = nil, nil
    end
    write_waiter(lock, waiter)
  else
    redis.call('HDEL', waiters_key(lock), waiter.id)
  end
  return holder
end

local function turn_deadline(waiter)
  return waiter.sending or NOW + (waiter.patience or TURN_MS)
end

-- Once one queue misses a turn, each has to show that it is served before anybody waits for it.
local function mark_queues_late(lock)
  for lane in pairs(lock.line.lanes) do
    local waiter = lane ~= HERE and lane ~= ORDERED and head(lock, lane)
    if waiter and not waiter.token then
      lock.line.lanes[lane] = LATE
      call(lock, waiter)
    end
  end
end

local function end_missed_turns(lock)
  local turns, missed = lock.line.turns, false
  for index = #turns, 1, -1 do
    if turns[index].deadline <= NOW and budget <= 0 then
      lock.unfinished = true
    elseif turns[index].deadline <= NOW then
      budget = budget - 1
      local waiter = read_waiter(lock, table.remove(turns, index).id)
      if waiter and waiter.lane == ORDERED then
        overtake(lock, waiter)
      elseif waiter then
        stand(lock, waiter)
        missed = true
      end
    end
  end
  if missed then
    mark_queues_late(lock)
  end
end

-- Moves the line as far as there is room. `asker` hears of its own grant in its reply.
local function admit(lock, asker)
  if not lock.line then
    return
  end
  lock.changed = true
  end_missed_turns(lock)
  while has_room(lock, math.huge) do
    local waiter = first_in_line(lock)
    if not waiter or not has_room(lock, waiter.limit) then
      return
    elseif budget <= 0 then
      lock.unfinished = true
      return
    end
    budget = budget - 2
    step_out(lock, waiter)
    if waiter.token then
      local holder = grant(lock, waiter)
      if holder.token ~= asker then
        tell_owner(holder.token, { 'grant', holder.token, digits(holder.fence) })
      end
    else
      local turns = lock.line.turns
      turns[#turns + 1] = { id = waiter.id, limit = waiter.limit, deadline = turn_deadline(waiter) }
      call(lock, waiter)
    end
  end
end

-- While holds are brief, the next job travels back during the current one instead of after it.
local function call_ahead(lock)
  if lock.line and lock.line.brief and lock.holders[1] then
    local waiter = first_in_line(lock)
    if waiter and not waiter.token then
      call(lock, waiter)
    end
  end
end

-- Moves the lines that are due. Returns the milliseconds until the next one is, or false.
function ops.sweep(shard)
  local index = shard .. 'due'
  while true do
    local key, due = unpack(redis.call('ZRANGE', index, 0, 0, 'WITHSCORES'))
    if not key or tonumber(due) > NOW or budget <= 0 then
      return key ~= nil and math.max(due - NOW, 0)
    end
    budget = budget - 3
    redis.call('ZREM', index, key)
    local lock = open_lock(shard, key)
    if lock.line then
      lock.line.due, lock.due_is_known = nil, true
      admit(lock)
      save_record(lock)
    end
  end
end
