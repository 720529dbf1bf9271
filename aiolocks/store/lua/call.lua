-- What one script call knows about itself.
--
-- The script is this file, records.lua, the other files as `parts`, and main.lua. Redis builds each
-- function anew on every call, which costs more than a free lock does, so parts load on demand.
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

local parts, built = {}, {}
local function need(name)
  built[name] = built[name] or parts[name]()
  return built[name]
end

-- Steps of open-ended work (clearing the dead, granting, sweeping) that are left in this call.
local budget = 100 + 2 * #OPERATIONS

-- Lua and cjson print only 14 digits, and fences have 16.
local function digits(number)
  return string.format('%d', number)
end

-- Fences and tickets: the server's time in microseconds, but never a step back.
local last_number, drew_numbers
local function read_counter()
  last_number = last_number or redis.call('INCRBY', HOME .. 'counter', '0')
end

local function next_number()
  read_counter()
  last_number, drew_numbers = math.max(last_number + 1, NOW_US), true
  return last_number
end

-- Receipts let a repeated operation report what its first run did.
local receipts = {}
local function sign(receipt)
  receipts[#receipts + 1] = receipt
  return true
end

local function signed_before(receipt)
  local old = table.concat(redis.call('LRANGE', HOME .. 'receipts:' .. CALLER, 0, -1), ',')
  return string.find(',' .. old .. ',', ',' .. receipt .. ',', 1, true) ~= nil and sign(receipt)
end

-- Notes for the caller travel in the reply. Broadcasts are published once the state is saved.
local notes, bodies, broadcasts = {}, {}, {}
