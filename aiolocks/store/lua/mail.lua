-- What goes in and out beside the operations and their results.

local mail, bodies_read = {}, 1

function mail.next_body()
  bodies_read = bodies_read + 1
  return ARGV[bodies_read]
end

function mail.broadcast(channel, note)
  broadcasts[#broadcasts + 1] = { PREFIX .. channel, cjson.encode(note) }
end

function mail.tell_owner(token, note)
  local owner = string.sub(token, 1, #CALLER)
  if owner == CALLER then
    notes[#notes + 1] = note
  else
    mail.broadcast('process:' .. owner, note)
  end
end

return mail
