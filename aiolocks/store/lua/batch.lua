-- What one batch of operations shares: the clock, the counter, the receipts and the reply.
--
-- The script is this file, records.lua, the other files as branches of `build`, and main.lua. Redis
-- makes each function anew for every batch, which costs more than a free lock does, so those parts
-- are built on demand.
--
-- KEYS[1]  the prefix of the shard that holds this batch's counter and receipts
-- ARGV[1]  JSON: key prefix, caller id, "pid@host", the queues that the caller serves, operations
-- ARGV[n]  message bodies, in the order in which the operations use them
--
-- An operation is { 'part.function', shard, arguments... }. Times are in milliseconds. Fences and
-- tickets cross the border as strings. store.py sends them, and replies.py decodes their results.
--
-- The declared keys never exist. A cluster therefore refuses the batch while its slot is moving,
-- instead of running it against the half of the keys that are still here.

local PREFIX, CALLER, PROCESS, SERVED, OPERATIONS = unpack(cjson.decode(ARGV[1]))
local HOME = KEYS[1]

local clock = redis.call('TIME')
local NOW_US = clock[1] * 1000000 + clock[2]
local NOW = math.floor(NOW_US / 1000)

local build
local built = {}
local function need(name)
  built[name] = built[name] or build(name)
  return built[name]
end

-- Steps of open-ended work (clearing the dead, granting, sweeping) that are left in this batch.
local budget = 100 + 2 * #OPERATIONS

-- Lua and cjson print only 14 digits, and fences have 16. '%d' overflows on 32-bit servers.
local function digits(number)
  return string.format('%.0f', number)
end

-- A full server judges a script by its first write alone. So ours is a harmless one that tells us
-- whether it is full, and if so a DEL, which it allows. From then on refuse_new_work decides.
local last_number, drew_numbers, out_of_memory, batch_error
local function begin_writing()
  last_number = redis.pcall('INCRBY', HOME .. 'counter', '0')
  if type(last_number) == 'table' then
    local text = last_number.err
    if string.find(text, 'maxmemory') then
      out_of_memory = text
      redis.call('DEL', HOME)
    elseif not (string.find(text, 'WRONGTYPE') or string.find(text, 'not an integer')) then
      last_number, batch_error = nil, text -- read-only, say: nothing has been or can be written
      error(text, 0)
    end
    last_number = tonumber(redis.pcall('GET', HOME .. 'counter')) or 0
  end
end

local function write(...)
  if not last_number then
    begin_writing()
  end
  return redis.call(...)
end

local function is_full()
  if not last_number then
    begin_writing()
  end
  return out_of_memory
end

local function refuse_new_work()
  if is_full() then
    error(out_of_memory, 0)
  end
end

-- Fences and tickets: the server's time in microseconds, but never a step back.
local function next_number()
  if not last_number then
    begin_writing()
  end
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

-- Notices for the caller travel in the reply. Broadcasts are published once the state is saved.
local own_notices, bodies, broadcasts = {}, {}, {}
