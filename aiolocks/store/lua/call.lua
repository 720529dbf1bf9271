-- What one script call knows about itself. The files of this folder are joined into one script.
--
-- KEYS[1]  the prefix of the shard that holds this call's counter and receipts
-- ARGV[1]  JSON: key prefix, caller id, "pid@host", the queues that the caller can feed, operations
-- ARGV[n]  message bodies, in the order in which the operations use them
--
-- The declared keys never exist. A cluster therefore refuses the call while its slot is moving,
-- instead of running it against the half of the keys that are still here.

local PREFIX, CALLER, PROCESS, SERVED, OPERATIONS = unpack(cjson.decode(ARGV[1]))
local HOME = KEYS[1]

local clock = redis.call('TIME')
local NOW_US = clock[1] * 1000000 + clock[2]
local NOW = math.floor(NOW_US / 1000)

local RECEIPTS_KEPT, RECEIPT_MS = 32, 60000

local ops = {}

-- Steps of open-ended work (clearing the dead, granting, sweeping) that are left in this call.
local budget = 100 + 2 * #OPERATIONS

-- Lua and cjson print only 14 digits, and fences have 16.
local function digits(number)
  return string.format('%d', number)
end

-- Fences and tickets: the server's time in microseconds, but never a step back.
local last_number
local function next_number()
  last_number = last_number or tonumber(redis.call('GET', HOME .. 'counter')) or 0
  last_number = math.max(last_number + 1, NOW_US)
  return last_number
end

-- Receipts let a repeated operation report what its first run did.
local receipts, old_receipts = {}, nil
local function sign(receipt)
  receipts[#receipts + 1] = receipt
  return true
end

local function signed_before(receipt)
  old_receipts = old_receipts
    or ',' .. table.concat(redis.call('LRANGE', HOME .. 'receipts:' .. CALLER, 0, -1), ',') .. ','
  return string.find(old_receipts, ',' .. receipt .. ',', 1, true) ~= nil and sign(receipt)
end

local bodies_read = 1
local function next_body()
  bodies_read = bodies_read + 1
  return ARGV[bodies_read]
end

-- Notes for the caller travel in the reply. All others are published once the state is saved.
local notes, bodies, broadcasts = {}, {}, {}
local function broadcast(channel, note)
  broadcasts[#broadcasts + 1] = { PREFIX .. channel, cjson.encode(note) }
end

local function tell_owner(token, note)
  local owner = string.sub(token, 1, #CALLER)
  if owner == CALLER then
    notes[#notes + 1] = note
  else
    broadcast('process:' .. owner, note)
  end
end

local function finish_call()
  if last_number then
    redis.call('SET', HOME .. 'counter', digits(last_number))
  end
  if receipts[1] then
    local key = HOME .. 'receipts:' .. CALLER
    redis.call('LPUSH', key, table.concat(receipts, ','))
    redis.call('LTRIM', key, 0, RECEIPTS_KEPT - 1)
    redis.call('PEXPIRE', key, RECEIPT_MS)
  end
  for _, message in ipairs(broadcasts) do
    -- A refused channel only makes waiters slower, so it must not fail work already done.
    redis.pcall('PUBLISH', message[1], message[2])
  end
end
