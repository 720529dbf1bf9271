-- Lock and claim records: read once a call, and written once at its end.
--
-- <shard>lock:<key>, <shard>claim:<key>   MessagePack { holders, line }
-- <shard>due                              sorted set: contended key -> when it next needs a look

local LOCK, CLAIM = 'lock:', 'claim:'
local HERE, ORDERED = 'here', 'ordered' -- lanes; each job queue has one more

local opened, opened_in_order = {}, {}

-- Returns the record, and on first sight the holders whose time has run out.
local function open_record(shard, kind, key)
  local name = shard .. kind .. key
  local record = opened[name]
  if record then
    return record
  end
  record = { name = name, shard = shard, key = key, holders = {} }
  opened[name] = record
  opened_in_order[#opened_in_order + 1] = record

  local stored = redis.call('GET', name)
  if not stored then
    return record
  end
  local holders, line = cmsgpack.unpack(stored)
  local lapsed
  record.line = line
  for _, holder in ipairs(holders) do
    if holder.deadline > NOW then
      record.holders[#record.holders + 1] = holder
    else
      lapsed = lapsed or {}
      lapsed[#lapsed + 1] = holder
    end
  end
  return record, lapsed
end

local function find_holder(record, token)
  for index, holder in ipairs(record.holders) do
    if holder.token == token then
      return holder, index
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

local function describe(holder)
  local age = NOW - math.floor(holder.fence / 1000)
  return {
    holder.token, digits(holder.fence), holder.process, holder.job or false, holder.job_id or false,
    math.max(age, 0), holder.deadline - NOW,
  }
end

local function waiters_key(lock)
  return lock.shard .. 'waiters:' .. lock.key
end

-- When the line can next move without anybody's help, or the earlier time already on file.
local function next_due(lock)
  local due = lock.unfinished and NOW or math.huge
  for _, holder in ipairs(lock.holders) do
    due = math.min(due, holder.deadline)
  end
  for _, turn in ipairs(lock.line.turns) do
    due = math.min(due, turn.deadline)
  end
  return math.min(due, lock.line.due or math.huge)
end

local function save_line(lock)
  local line, index = lock.line, lock.shard .. 'due'
  if redis.call('EXISTS', waiters_key(lock)) == 0 then
    lock.line = nil
    if line.due then
      redis.call('ZREM', index, lock.key)
    end
    return
  end
  local due = next_due(lock)
  if due < (line.due or math.huge) then
    line.due = due
    redis.call('ZADD', index, due, lock.key)
    -- Workers look every second. Other waiters sleep until the time that they were last told.
    if not lock.due_is_known and (line.lanes[HERE] or line.lanes[ORDERED]) then
      broadcast('alarms', { 'alarm', lock.shard, due - NOW })
    end
  end
end

local function save_record(record)
  record.changed = false
  if record.line then
    save_line(record)
  end
  if record.line then
    -- No expiry: the line may hold the places of jobs. The index of due keys finds it again.
    redis.call('SET', record.name, cmsgpack.pack(record.holders, record.line))
  elseif record.holders[1] then
    local last = 0
    for _, holder in ipairs(record.holders) do
      last = math.max(last, holder.deadline)
    end
    redis.call('SET', record.name, cmsgpack.pack(record.holders), 'PXAT', digits(last))
  else
    redis.call('DEL', record.name)
  end
end
