-- Lock and claim records: read once a batch, and written once at its end.
--
-- <shard>lock:<key>, <shard>claim:<key>   MessagePack: the holders, the line (waiters.lua) and,
--                                         for a rate, its windows (rates.lua)
--
-- A holder is { token, fence, deadline, ttl, limit, process, job, job_id }. If it is an ordered
-- job, `place` is the id of the waiter that keeps its place.

local LOCK, CLAIM = 'lock:', 'claim:'
local NONE, CROWD = {}, 16

local opened, opened_in_order = {}, {}

local function decode_record(stored)
  local holders, line, rate = cmsgpack.unpack(stored)
  local lapsed
  assert(line and line.lanes and line.turns or (holders[1] or rate.windows) and not line)
  for index = #holders, 1, -1 do
    if holders[index].deadline <= NOW then
      lapsed = lapsed or {}
      lapsed[#lapsed + 1] = table.remove(holders, index)
    end
  end
  return holders, line or nil, rate, lapsed
end

-- Raises if the record or its line is damaged, which is before anything has been written.
local function open_record(shard, kind, key)
  local name = shard .. kind .. key
  local record = opened[name]
  if record then
    return record
  end
  local stored = redis.call('GET', name)
  local ok, holders, line, rate, lapsed = true, nil, nil, nil, nil
  if stored then
    ok, holders, line, rate, lapsed = pcall(decode_record, stored)
  end
  if not ok then
    error('WRONGTYPE the value of ' .. name .. ' is no record', 0)
  end
  record = { name = name, shard = shard, key = key, holders = holders or {}, line = line, rate = rate }
  if line then
    need('waiters').reopen_line(record, lapsed)
  end
  opened[name] = record
  opened_in_order[#opened_in_order + 1] = record
  return record
end

local function find_holder(record, token)
  local holders = record.holders
  if #holders > CROWD then -- most searches fail, and a batch may make a hundred
    if not record.ever_held then
      record.ever_held = {}
      for index = 1, #holders do
        record.ever_held[holders[index].token] = true
      end
    end
    if not record.ever_held[token] then
      return nil
    end
  end
  for index = 1, #holders do
    if holders[index].token == token then
      return holders[index], index
    end
  end
end

local function drop_holder(record, token)
  local holder, index = find_holder(record, token)
  if holder then
    table.remove(record.holders, index)
    record.changed = true
  end
  return holder
end

-- A fence is the time at which it was drawn.
local function age(holder)
  return math.max(NOW - math.floor(holder.fence / 1000), 0)
end

-- Returns { token, fence, process, job, job id, age, time left }.
local function describe(holder)
  return {
    holder.token, digits(holder.fence), holder.process, holder.job or false, holder.job_id or false,
    age(holder), holder.deadline - NOW,
  }
end

-- The strictest limit among the newcomer, the holders and those whose turn it is decides.
local function has_room(lock, limit)
  if lock.rate then
    return need('rates').has_room(lock, limit)
  end
  local holders, turns = lock.holders, lock.line and lock.line.turns or NONE
  local taken = #holders + #turns
  if taken == 0 or taken >= limit then
    return taken < limit
  end
  if taken >= (lock.strictest or 0) then -- never too high, so it saves a look at a large crowd
    lock.strictest = math.huge
    for _, group in ipairs({ holders, turns }) do
      for index = 1, #group do
        lock.strictest = math.min(lock.strictest, group[index].limit)
      end
    end
  end
  return taken < lock.strictest
end

local function hold(lock, token, deadline, ttl, limit, process, job, job_id)
  local holder = {
    token = token, fence = next_number(), deadline = deadline, ttl = ttl, limit = limit,
    process = process, job = job, job_id = job_id,
  }
  lock.holders[#lock.holders + 1] = holder
  if lock.ever_held then
    lock.ever_held[token] = true
  end
  if lock.strictest then
    lock.strictest = math.min(lock.strictest, limit)
  end
  lock.changed = true
  return holder
end

local function save_record(record)
  record.changed = false
  if record.line then
    need('line').save(record)
  end
  local rate_ends = record.rate and need('rates').tidy(record)
  if record.line then
    -- No expiry: the line may hold the places of jobs. The index of due keys finds it again.
    local rate = record.rate and cmsgpack.pack(record.rate) or ''
    write('SET', record.name, cmsgpack.pack(record.holders, record.line) .. rate)
  elseif rate_ends and rate_ends > NOW then
    write('SET', record.name, cmsgpack.pack(NONE, false, record.rate), 'PXAT', digits(rate_ends))
  elseif record.holders[1] then
    local last = 0
    for _, holder in ipairs(record.holders) do
      last = math.max(last, holder.deadline)
    end
    write('SET', record.name, cmsgpack.pack(record.holders), 'PXAT', digits(last))
  else
    write('DEL', record.name)
  end
end
