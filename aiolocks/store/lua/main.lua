-- Runs the operations in order, saves what they changed, and only then tells anybody.
-- The reply is JSON [results, notes], followed by any message bodies.

local RECEIPTS_KEPT, RECEIPT_MS = 32, '60000'

local results, named = {}, {}
for index = 1, #OPERATIONS do
  local name = OPERATIONS[index][1]
  if not named[name] then
    local part, operation = string.match(name, '(.*)%.(.*)')
    named[name] = need(part)[operation]
  end
end
-- A full server judges a script by its first write alone, so new work starts with one it refuses.
if named['locks.enter'] or named['claims.claim'] or named['places.reserve'] then
  read_counter()
end
for index = 1, #OPERATIONS do
  results[index] = named[OPERATIONS[index][1]](unpack(OPERATIONS[index], 2))
end

for index = 1, #opened_in_order do
  if opened_in_order[index].changed then
    save_record(opened_in_order[index])
  end
end
if drew_numbers then
  redis.call('SET', HOME .. 'counter', digits(last_number))
end
if receipts[1] then
  local key = HOME .. 'receipts:' .. CALLER
  if redis.call('LPUSH', key, table.concat(receipts, ',')) > 2 * RECEIPTS_KEPT then
    redis.call('LTRIM', key, 0, RECEIPTS_KEPT - 1)
  end
  redis.call('PEXPIRE', key, RECEIPT_MS)
end
for _, message in ipairs(broadcasts) do
  -- A refused channel only makes waiters slower, so it must not fail work already done.
  redis.pcall('PUBLISH', message[1], message[2])
end
return { cjson.encode({ results, notes }), unpack(bodies) }
