-- Runs the operations in order. The reply is JSON [results, notes], then any message bodies.

local results = {}
for index, operation in ipairs(OPERATIONS) do
  results[index] = ops[operation[1]](unpack(operation, 2))
end
for _, record in ipairs(opened_in_order) do
  if record.changed then
    save_record(record)
  end
end
finish_call()
return { cjson.encode({ results, notes }), unpack(bodies) }
