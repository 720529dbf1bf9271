-- Rates: the costs that start in any window of `per` ms never exceed `limit`.
--
-- A rate has the record and the line of a lock, under shards of its own, and never has holders.
-- Where a lock has a limit, a rate has a demand: a list of { per, limit, cost }, all of which must
-- fit. Nobody is charged in its absence: a waiter gets a turn, and is charged when it asks again.
--
-- <shard>log:<per>:<key>   sorted set: "<cost>:<token>" -> the time of the charge, in microseconds
--
-- The record's third value is { windows, paused }: per -> { used, limit, ends, added }, and until
-- when. `used` is the sum of the log, and at `ends` its last entry leaves the window. `added` counts
-- the charges, if any, since the entries that have left it were last taken out.

local rates = {}

local PAGE, MOST_PAGES, MOST_TURNS, TRIM_EVERY = 200, 10, 200, 16

-- Printing a number is slow, and a permit names the same few a dozen times.
local printed = {}
local function text(number)
  printed[number] = printed[number] or digits(number)
  return printed[number]
end

local function open_rate(shard, key)
  local lock = open_record(shard, LOCK, key)
  lock.rate = lock.rate or { windows = {} }
  return lock
end

local function log_key(lock, per)
  return lock.shard .. 'log:' .. text(per) .. ':' .. lock.key
end

local function cost_of(entry)
  return tonumber(string.match(entry, '%d+'))
end

local function stored_window(lock, per)
  local window = lock.rate.windows[text(per)]
  if not window or window.ends <= NOW then
    window = { used = 0, ends = 0 }
    lock.rate.windows[text(per)] = window
  end
  return window
end

-- The window, less the entries that have left it. It stops at `enough`, after one page a batch.
local function window_of(lock, per, enough)
  local window = stored_window(lock, per)
  lock.pages = lock.pages or {}
  local pages = lock.pages[per] or 0
  while window.used > 0 and (pages == 0 or window.used > enough and pages < MOST_PAGES) do
    local log, before = log_key(lock, per), text(NOW_US - per * 1000)
    local old = redis.call('ZRANGEBYSCORE', log, '-inf', before, 'LIMIT', 0, PAGE)
    pages = #old < PAGE and math.huge or pages + 1
    window.added = nil
    if old[1] then
      write('ZREM', log, unpack(old))
      for _, entry in ipairs(old) do
        window.used = math.max(window.used - cost_of(entry), 0)
      end
      lock.changed = true
    end
  end
  lock.pages[per] = pages
  lock.unfinished = lock.unfinished or (pages == MOST_PAGES and window.used > enough)
  return window
end

local function kept_for_turns(lock, per)
  local kept = 0
  for _, turn in ipairs(lock.line and lock.line.turns or NONE) do
    for _, each in ipairs(turn.limit) do
      kept = kept + (each[1] == per and each[3] or 0)
    end
  end
  return kept
end

function rates.has_room(lock, demand)
  if (lock.rate.paused or 0) > NOW or (lock.line and #lock.line.turns >= MOST_TURNS) then
    return false
  end
  for _, each in ipairs(demand) do
    local per, limit, cost = unpack(each)
    local enough = limit - cost - kept_for_turns(lock, per)
    if window_of(lock, per, enough).used > enough then
      return false
    end
  end
  return true
end

-- An absent job's own costs, under the windows and limits that its job last came with.
function rates.updated(demand, latest)
  local updated = {}
  for _, own in ipairs(demand) do
    for _, new in ipairs(latest) do
      if new[1] == own[1] then
        updated[#updated + 1] = { own[1], new[2], math.min(own[3], new[2]) }
      end
    end
  end
  return updated
end

-- When entries that cost `amount` in all will have left the window. Where that is too far to
-- look, the answer is too early, or if `late_is_better` too late.
local function time_to_free(lock, per, window, amount, late_is_better)
  local log, index = log_key(lock, per), amount - 1
  if redis.call('ZCOUNT', log, '-inf', '+inf') ~= window.used then -- or each entry costs 1
    local entries = redis.call('ZRANGE', log, 0, math.min(amount, PAGE) - 1)
    index = late_is_better and -1 or #entries - 1
    for position, entry in ipairs(entries) do
      amount = amount - cost_of(entry)
      if amount <= 0 then
        index = position - 1
        break
      end
    end
  end
  local charged = redis.call('ZRANGE', log, index, index, 'WITHSCORES')[2]
  return charged and math.ceil(charged / 1000) + per or window.ends
end

-- When there will be room for the waiter at this position, if those ahead cost as much as it does.
function rates.ready_at(lock, demand, position, late_is_better)
  local paused = math.max(lock.rate.paused or 0, NOW)
  local ready = paused
  for _, each in ipairs(demand) do
    local per, limit, cost = unpack(each)
    local window = window_of(lock, per, math.huge)
    local excess = window.used + kept_for_turns(lock, per) + cost * position - limit
    local rounds = math.max(math.ceil((excess - window.used) / limit), 0)
    excess = excess - rounds * limit
    local freed = excess > 0 and time_to_free(lock, per, window, excess, late_is_better) or NOW
    ready = math.max(ready, math.max(freed, paused) + rounds * per)
  end
  return ready
end

function rates.charge(lock, token, demand)
  for _, each in ipairs(demand) do
    local per, limit, cost = unpack(each)
    local log, window = log_key(lock, per), stored_window(lock, per)
    if (window.added or 0) >= TRIM_EVERY then
      window_of(lock, per, math.huge)
    end
    if window.used == 0 then -- in its last millisecond the log may outlive what `used` knew of it
      write('DEL', log)
    end
    if write('ZADD', log, text(NOW_US), text(cost) .. ':' .. token) == 1 then
      window.used = window.used + cost
    end
    window.limit, window.ends, window.added = limit, NOW + per + 1, (window.added or 0) + 1
    write('PEXPIRE', log, text(per + 1))
  end
  lock.changed, lock.charged = true, token
end

-- Drops the windows that have emptied. Returns when the record has nothing left to say.
function rates.tidy(lock)
  local last = lock.rate.paused or 0
  for per, window in pairs(lock.rate.windows) do
    lock.rate.windows[per] = window.ends > NOW and window or nil
    last = math.max(last, window.ends)
  end
  return last
end

-- Returns whether `token` had been charged.
local function refund(lock, token, demand)
  local refunded = false
  for _, each in ipairs(demand) do
    local window = window_of(lock, each[1], math.huge)
    if write('ZREM', log_key(lock, each[1]), text(each[3]) .. ':' .. token) == 1 then
      window.used, lock.changed, refunded = math.max(window.used - each[3], 0), true, true
    end
  end
  return refunded
end

-- In how many of its windows `token` has a charge. Raises if a log is damaged.
local function count_charges(lock, token, demand)
  local count = 0
  for _, each in ipairs(demand) do
    -- As ZSCORE, which the least ACL does not allow.
    local at = write('ZADD', log_key(lock, each[1]), 'XX', 'INCR', 0, text(each[3]) .. ':' .. token)
    count = count + (at and tonumber(at) > NOW_US - each[1] * 1000 and 1 or 0)
  end
  return count
end

-- Whether one cost fits even if nothing has left its window. Then the log need not be read, not
-- even for an earlier charge of the same token, which a new one would only move.
local function plainly_fits(lock, demand)
  local per, limit, cost = unpack(demand[1])
  local is_open = not (demand[2] or lock.line or is_full()) and (lock.rate.paused or 0) <= NOW
  return is_open and stored_window(lock, per).used + cost <= limit
end

-- As locks.enter, with a demand for the limit. Success is a charge, and returns a fresh ticket.
function rates.enter(shard, key, token, ttl, demand, presence, ticket, job)
  local lock = open_rate(shard, key)
  if not ticket and plainly_fits(lock, demand) then
    rates.charge(lock, token, demand)
    return digits(next_number())
  end
  local charges = count_charges(lock, token, demand)
  job = job or NONE
  if charges > 0 and charges < #demand then -- a repeat so late that others may have its room
    refund(lock, token, demand)
  end
  if charges == #demand then
    rates.charge(lock, token, demand) -- a repeat: the body has yet to start, so the charge moves
  elseif ticket and job.job_id and need('waiters').was_dropped(lock, job.id) then
    return 'dropped'
  elseif not lock.line and rates.has_room(lock, demand) then
    if not (ticket or job.resumed) then
      refuse_new_work()
    end
    rates.charge(lock, token, demand)
  else
    local _, busy = need('waiting').enter(lock, token, ttl, demand, presence, ticket, job)
    if lock.charged ~= token then
      return busy
    end
  end
  return digits(next_number())
end

-- Undoes whatever `token` has: its charge, or its place in line as the waiter `id`. The room is
-- then kept for `id` for `keep` ms, unless that is false. Returns true.
function rates.give_back(shard, key, token, demand, id, keep)
  local lock = open_rate(shard, key)
  local refunded = refund(lock, token, demand)
  if keep and refunded then
    local waiters = need('waiters')
    waiters.open_line(lock, waiters.HERE)
    waiters.begin_turn(lock, { id = id, limit = demand }, NOW + keep)
  end
  if lock.line then
    need('waiting').leave(lock, token, nil, id or token, false)
  end
  return true
end

-- The body that was charged has only now started, so its window starts now too, even if the
-- charge has left it meanwhile. Returns true.
function rates.start(shard, key, token, demand)
  rates.charge(open_rate(shard, key), token, demand)
  return true
end

-- Stops grants for at least `ms` from now. Returns true.
function rates.pause(shard, key, ms, receipt)
  local lock = open_rate(shard, key)
  if not signed_before(receipt) then
    lock.rate.paused, lock.changed = math.max(lock.rate.paused or 0, NOW + ms), true
    sign(receipt)
  end
  return true
end

-- Returns { number waiting, ms of pause left, { per, limit, used } for each window that is in use }.
function rates.inspect(shard, key)
  local lock, windows = open_rate(shard, key), {}
  for per in pairs(lock.rate.windows) do
    local window = window_of(lock, tonumber(per), 0)
    windows[#windows + 1] = window.used > 0 and { tonumber(per), window.limit, window.used } or nil
  end
  local waiting = need('operator').inspect(shard, key, LOCK)[2]
  return { waiting, math.max((lock.rate.paused or 0) - NOW, 0), windows }
end

-- Forgets all charges, and ends a pause. Returns true.
function rates.reset(shard, key, receipt)
  local lock = open_rate(shard, key)
  if not signed_before(receipt) then
    for per in pairs(lock.rate.windows) do
      write('DEL', log_key(lock, tonumber(per)))
    end
    lock.rate, lock.changed = { windows = {} }, true
    need('line').admit(lock)
    sign(receipt)
  end
  return true
end

return rates
