-- Runs the operations in order, saves what they changed, and only then tells anybody.
-- The reply is JSON [results, notices], followed by any message bodies.
--
-- An operation that fails gets { error = text } as its result, and the others go on. A script has
-- no rollback, so each operation reads all that could fail it before its first write.
--
-- A '+' before its name chains an operation to the one before it: unless that one has returned a
-- fence, it is not run, and its result is false.

local RECEIPTS_KEPT, RECEIPT_MS = 32, '60000'

local function failure(cause)
  if batch_error then
    error(batch_error, 0) -- Redis 6.2 cannot report a table
  end
  return { error = type(cause) == 'table' and cause.err or tostring(cause) }
end

local results, named, chained = {}, {}, {}
for index = 1, #OPERATIONS do
  local name = OPERATIONS[index][1]
  if not named[name] then
    local mark, part, operation = string.match(name, '(%+?)(.*)%.(.*)')
    named[name], chained[name] = need(part)[operation], mark == '+'
  end
  local ok, result = true, false
  if not chained[name] or tonumber(results[index - 1]) then
    ok, result = pcall(named[name], unpack(OPERATIONS[index], 2))
  end
  if not ok then
    result = failure(result)
  end
  results[index] = result
end

for _, record in ipairs(opened_in_order) do
  if record.changed then
    local ok, cause = pcall(save_record, record)
    for index = 1, ok and 0 or #OPERATIONS do
      if OPERATIONS[index][3] == record.key then
        results[index] = failure(cause)
      end
    end
  end
end
if drew_numbers then
  redis.call('SET', HOME .. 'counter', digits(last_number))
end
if receipts[1] then
  local key = HOME .. 'receipts:' .. CALLER
  local ok, count = pcall(write, 'LPUSH', key, table.concat(receipts, ','))
  if ok and count > 2 * RECEIPTS_KEPT then
    redis.call('LTRIM', key, 0, RECEIPTS_KEPT - 1)
  end
  redis.call('PEXPIRE', key, RECEIPT_MS)
end
for _, message in ipairs(broadcasts) do
  -- A refused channel only makes waiters slower, so it must not fail work already done.
  redis.pcall('PUBLISH', message[1], message[2])
end
return { cjson.encode({ results, own_notices }), unpack(bodies) }
