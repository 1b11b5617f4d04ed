-- This is version 1 of Feedline's stream format, which the manual describes. Every change to a stream is made here.
-- KEYS[1] is feedline:{NAME} and ARGV[1] an action. Any action may be repeated after a lost reply.
local VERSION = '1'
local PAGE_BYTES = 1048512  -- With its header, a page just fits an allocation of 1 MiB.
local SIZES = {
  bool = 1, int8 = 1, uint8 = 1, int16 = 2, uint16 = 2, float16 = 2, bfloat16 = 2, int32 = 4, uint32 = 4, float32 = 4,
  int64 = 8, uint64 = 8, float64 = 8, complex64 = 8, complex128 = 16,
}

local call, home = redis.call, KEYS[1]
local function refuse(code, text) return redis.error_reply(code .. ' ' .. text) end
if not string.match(home, '^feedline:{[^{}]+}$') then return refuse('USAGE', 'the key must be feedline:{NAME}') end

-- While a cluster moves this slot, any call on a key that is absent fails, and would leave an action half done. The
-- keys are too many to declare, so one that never exists is tried before anything is written.
if redis.pcall('HGETALL', home .. ':absent').err then
  call('HGETALL', home)  -- This reports any other cause, such as a user without the right to read.
  return refuse('TRYAGAIN', 'the cluster is moving the stream')
end

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local stored, info = call('HGETALL', home), {}
for i = 1, #stored, 2 do info[stored[i]] = stored[i + 1] end
local first, stop, limit = tonumber(info.first), tonumber(info.stop), tonumber(info.max_samples)

local function own(part) return home .. ':' .. info.origin .. ':' .. part end
local function whole(text) return text and string.match(text, '^%d+$') and tonumber(text) end
local function announce(channel) call('XADD', home .. ':' .. channel, 'MAXLEN', 1, '*', 'stop', stop) end

local function latest(channel)
  local entry = call('XREVRANGE', home .. ':' .. channel, '+', '-', 'COUNT', 1)[1]
  return entry and entry[1] or '0-0'
end

-- Parse a field that is written as name:dtype:shape. Return its name and the size of one sample in bytes.
local function parse(field)
  local name, dtype, shape = string.match(field, '^([^:,]+):(%w+):([%dx]*)$')
  local size = SIZES[dtype]
  if not size or (shape ~= '' and string.gsub('x' .. shape, 'x[1-9]%d*', '') ~= '') then return end
  for extent in string.gmatch(shape, '%d+') do size = size * extent end
  return name, size
end

-- Return the readers' holds, and delete those that have expired. An expired hold first gets one short extension, since
-- it may have been the server that was away and not the reader.
local function live_holds()
  local all, holds = call('HGETALL', own('holds')), {}
  for i = 1, #all, 2 do
    local hold = cjson.decode(all[i + 1])
    if hold.expires < now and not hold.lapsed then
      hold.lapsed, hold.expires = true, now + math.floor(hold.lease / 3)
      call('HSET', own('holds'), all[i], cjson.encode(hold))
    end
    if hold.expires < now then
      call('HDEL', own('holds'), all[i])
    else
      holds[#holds + 1] = hold
    end
  end
  return holds
end

local function oldest_needed(hold)
  local oldest = stop
  for _, range in ipairs(hold.ranges) do oldest = math.min(oldest, range[1]) end
  return math.max(oldest, first)
end

-- Delete the pages that lie before `first` and in no hold.
local function sweep(holds)
  if not info.fields then return end
  local kept, rows, gap = {{first, math.huge}}, tonumber(info.page_rows), 0
  for _, hold in ipairs(holds) do
    for _, range in ipairs(hold.ranges) do
      if range[1] < range[2] then kept[#kept + 1] = range end
    end
  end
  table.sort(kept, function(a, b) return a[1] < b[1] end)
  for _, range in ipairs(kept) do
    local last = math.floor(range[1] / rows) - 1
    if gap <= last then
      for _, page in ipairs(call('ZRANGEBYSCORE', own('pages'), gap, last)) do
        for field in string.gmatch(info.fields, '[^,]+') do call('DEL', own(page .. ':' .. parse(field))) end
      end
      call('ZREMRANGEBYSCORE', own('pages'), gap, last)
    end
    gap = math.max(gap, math.ceil(range[2] / rows))
  end
end

-- Return the new `first` that lets `count` more samples in. If there is none, return nil and the reader in the way.
local function make_room(count, holds)
  local wanted, waits = stop + count - limit, info.when_full == 'wait'
  if waits and #holds == 0 and wanted > math.max(tonumber(info.released), first) then return nil, '' end
  local allowed = wanted
  for _, hold in ipairs(holds) do
    if (waits or hold.once) and oldest_needed(hold) < wanted then
      -- A reader that cannot go on without more samples gets them beyond the bound, or both would wait for ever.
      if hold.wants <= stop then return nil, hold.reader end
      allowed = math.min(allowed, oldest_needed(hold))
    end
  end
  return allowed
end

local function append(name, size, bytes, count, rows)
  local done = 0
  while done < count do
    local page, offset = math.floor((stop + done) / rows), (stop + done) % rows
    local taken, key = math.min(rows - offset, count - done), own(page .. ':' .. name)
    local part = taken == count and bytes or string.sub(bytes, done * size + 1, (done + taken) * size)
    if taken == rows then
      call('SET', key, part)
    else
      -- A page gets its full size at once, because Redis gives a growing string up to twice the memory that it needs.
      if offset == 0 then call('SETRANGE', key, rows * size - 1, '\0') end
      call('SETRANGE', key, offset * size, part)
    end
    done = done + taken
  end
end

local actions = {}

function actions.open(writers, max_samples, when_full, metadata)
  if not (whole(writers) and whole(writers) > 0 and whole(max_samples) and metadata)
      or (when_full ~= 'wait' and when_full ~= 'drop') then
    return refuse('USAGE', 'open takes WRITERS (1 or more), MAX_SAMPLES (0 for no bound), wait or drop, and METADATA')
  end
  if not (string.match(metadata, '^%s*{') and pcall(cjson.decode, metadata)) then
    return refuse('USAGE', 'METADATA must be a JSON object')
  end
  if not info.origin then
    info.origin, stop = string.sub(redis.sha1hex(home .. clock[1] .. '.' .. clock[2]), 1, 12), 0
    call('HSET', home, 'version', VERSION, 'origin', info.origin, 'writers', whole(writers), 'max_samples',
      whole(max_samples), 'when_full', when_full, 'metadata', metadata, 'first', 0, 'stop', 0, 'chunks', 0,
      'released', 0, 'finished', 0, 'created', now, 'updated', now)
    announce('news')
  elseif tonumber(info.writers) ~= whole(writers) or limit ~= whole(max_samples) or info.when_full ~= when_full then
    return refuse('SETTINGS', 'it was opened with writers=' .. info.writers .. ', max_samples='
      .. (limit > 0 and info.max_samples or 'None') .. ' and when_full=' .. info.when_full)
  elseif metadata ~= '{}' and metadata ~= info.metadata then
    if info.metadata ~= '{}' then return refuse('SETTINGS', 'it was opened with metadata=' .. info.metadata) end
    call('HSET', home, 'metadata', metadata)
  end
  return info.origin
end

function actions.put(_, writer, number, count, ...)
  local parts, fields, columns, widest = {...}, {}, {}, 1
  number, count = whole(number), whole(count)
  if not (number and number > 0 and count) or #parts == 0 or #parts % 2 == 1 then
    return refuse('USAGE', 'put takes ORIGIN, WRITER, NUMBER (from 1), SAMPLES, and a FIELD and BYTES for each field')
  end
  local last = tonumber(call('HGET', own('puts'), writer) or 0)
  if number == last then return {'OK'} end
  if number < last then
    return refuse('USAGE', 'this WRITER has put ' .. last .. ' chunks already; a program that starts anew needs another')
  end
  if number > last + 1 then
    return refuse('LOST', 'this is chunk ' .. number .. ' of its writer, and the last that the server has is ' .. last)
  end
  if info.ended then return refuse('ENDED', 'it has ended') end
  if call('SISMEMBER', own('finished'), writer) == 1 then return refuse('ENDED', 'this writer has finished') end
  local matches = true
  for i = 1, #parts, 2 do
    local name, size = parse(parts[i])
    if not name or columns[name] then
      return refuse('USAGE', 'each FIELD must be name:dtype:shape with a name of its own, such as u:float32:64x64')
    end
    if #parts[i + 1] ~= size * count then
      return refuse('USAGE', parts[i] .. ' has ' .. #parts[i + 1] .. ' bytes and needs ' .. size * count)
    end
    matches = matches and (not info.fields or string.find(',' .. info.fields .. ',', ',' .. parts[i] .. ',', 1, true))
    fields[#fields + 1], columns[name], widest = parts[i], {size, parts[i + 1]}, math.max(widest, size)
  end
  fields = table.concat(fields, ',')
  if not matches or #fields ~= #(info.fields or fields) then
    return refuse('FIELDS', 'its fields are ' .. info.fields .. ' and those of the chunk are ' .. fields)
  end
  if limit > 0 and count > limit and info.when_full == 'wait' then
    return refuse('SIZE', 'the chunk has ' .. count .. ' samples and max_samples is ' .. limit)
  end
  local most = limit > 0 and math.min(limit / 8, 16384) or 16384
  local rows = tonumber(info.page_rows) or math.max(1, math.floor(math.min(PAGE_BYTES / widest, most)))
  for name in pairs(columns) do
    if stop % rows > 0 and call('EXISTS', own(math.floor(stop / rows) .. ':' .. name)) == 0 then
      return refuse('GONE', 'its latest samples were deleted or evicted')
    end
  end
  local holds, new_first, obstacle = nil, first, nil
  if limit > 0 and stop + count - first > limit then
    holds = live_holds()
    new_first, obstacle = make_room(count, holds)
    if not new_first then
      call('SET', own('waiting'), count, 'PX', 5000)
      return {'FULL', latest('room'), obstacle}
    end
  end
  for name, column in pairs(columns) do append(name, column[1], column[2], count, rows) end
  if limit > 0 then
    for page = math.ceil(stop / rows), math.ceil((stop + count) / rows) - 1 do call('ZADD', own('pages'), page, page) end
    call('DEL', own('waiting'))
  end
  first, stop, info.fields, info.page_rows = new_first, stop + count, info.fields or fields, rows
  call('HSET', home, 'fields', info.fields, 'page_rows', rows, 'first', first, 'stop', stop, 'chunks', info.chunks + 1,
    'updated', now, 'last_writer', writer, 'last_number', number)
  call('HSET', own('puts'), writer, number)
  if holds then
    if info.when_full == 'drop' then call('HSET', home, 'dropped', first) end
    sweep(holds)
  end
  announce('news')
  return {'OK'}
end

-- Use up the number of a put whose outcome is unknown, so that it can no longer be stored if it has not been by now.
function actions.pass(_, writer, number)
  if tonumber(call('HGET', own('puts'), writer) or 0) == number - 1 then call('HSET', own('puts'), writer, number) end
end

function actions.finish(_, writer, chunks)
  if not whole(chunks) then return refuse('USAGE', 'finish takes ORIGIN, WRITER and the NUMBER of its last chunk') end
  local last = tonumber(call('HGET', own('puts'), writer) or 0)
  if last < whole(chunks) then
    return refuse('LOST', 'this writer has put ' .. chunks .. ' chunks, and the server has ' .. last .. ' of them')
  end
  call('SADD', own('finished'), writer)
  local finished = call('SCARD', own('finished'))
  call('HSET', home, 'finished', finished)
  if finished >= tonumber(info.writers) then
    call('HSET', home, 'ended', 1)
    announce('news')
    announce('room')
  end
  return {'OK'}
end

-- The remaining actions are for readers. This one describes the stream and sets a reader's hold, which `claim` gives as
-- JSON. The hold also takes in the newest `reach` samples.
function actions.look(holder, claim, reach)
  local is_whole, waiting = 1, 0
  if info.origin and limit > 0 and holder then
    local hold, rows = cjson.decode(claim), tonumber(info.page_rows)
    if hold.origin ~= '' and hold.origin ~= info.origin then return {stored, latest('news'), 0, 0} end
    local range = hold.ranges[#hold.ranges]
    if range and rows and range[1] < math.min(first, range[2]) then
      local low, high = math.floor(range[1] / rows), math.ceil(range[2] / rows) - 1
      is_whole = call('ZCOUNT', own('pages'), low, high) == high - low + 1 and 1 or 0
    end
    if reach ~= '0' then table.insert(hold.ranges, {math.max(first, stop - reach), stop}) end
    hold.expires = now + hold.lease
    call('HSET', own('holds'), holder, cjson.encode(hold))
    local holds, released = live_holds(), stop
    for _, each in ipairs(holds) do released = math.min(released, oldest_needed(each)) end
    call('HSET', home, 'released', released)
    sweep(holds)
    announce('room')
    waiting = tonumber(call('GET', own('waiting')) or 0)
  end
  return {stored, latest('news'), is_whole, waiting}
end

function actions.renew(_, holder, claim)
  local hold = cjson.decode(call('HGET', own('holds'), holder) or claim)
  hold.expires, hold.lapsed = now + hold.lease, nil
  return call('HSET', own('holds'), holder, cjson.encode(hold))
end

function actions.release(_, holder)
  call('HDEL', own('holds'), holder)
  sweep(live_holds())
  announce('room')
end

local action = ARGV[1]
if not actions[action] then return refuse('USAGE', 'the first argument must be open, put or finish') end
if #stored > 0 and info.version ~= VERSION then
  return refuse('VERSION', 'its format has version ' .. tostring(info.version) .. ' and this is version ' .. VERSION)
end
if action ~= 'open' and action ~= 'look' and (not info.origin or info.origin ~= ARGV[2]) then
  return refuse('GONE', 'it was flushed, deleted or created anew')
end
return actions[action](unpack(ARGV, 2))
