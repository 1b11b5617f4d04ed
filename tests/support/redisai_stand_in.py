"""Stands in for the RedisAI module: `python redisai_stand_in.py PORT...`, with the ports of real loopback servers.

It prints a port of its own for each. `AI.TENSORSET` and `AI.TENSORGET` become scripts that keep a tensor in a hash and
give RedisAI's replies; all else passes through. So pipelines, redirections and restarts are the real server's.
"""

import contextlib
import socket
import sys
import threading

SET = b"""
local sizes = {FLOAT=4, DOUBLE=8, INT8=1, INT16=2, INT32=4, INT64=8, UINT8=1, UINT16=2, BOOL=1}
local size = sizes[ARGV[1]]
if not size then return redis.error_reply('ERR invalid data type') end
for i = 2, #ARGV - 2 do
    if tonumber(ARGV[i]) <= 0 then return redis.error_reply('ERR invalid or negative value found in tensor shape') end
    size = size * ARGV[i]
end
if size ~= #ARGV[#ARGV] then return redis.error_reply('ERR data length does not match tensor shape and type') end
redis.call('HSET', KEYS[1], 'dtype', ARGV[1], 'shape', table.concat(ARGV, ' ', 2, #ARGV - 2), 'blob', ARGV[#ARGV])
return redis.status_reply('OK')
"""
GET = b"""
if redis.call('EXISTS', KEYS[1]) == 0 then
    return redis.error_reply('ERR tensor key is empty or in a different shard')
end
local dtype = redis.pcall('HGET', KEYS[1], 'dtype')
if type(dtype) ~= 'string' then
    return redis.error_reply('WRONGTYPE Operation against a key holding the wrong kind of value')
end
if ARGV[1] == 'BLOB' then return redis.call('HGET', KEYS[1], 'blob') end
local shape = {}
for size in string.gmatch(redis.call('HGET', KEYS[1], 'shape'), '%d+') do shape[#shape + 1] = tonumber(size) end
if ARGV[2] ~= 'BLOB' then return {'dtype', dtype, 'shape', shape} end
return {'dtype', dtype, 'shape', shape, 'blob', redis.call('HGET', KEYS[1], 'blob')}
"""
SCRIPTS = {b"AI.TENSORSET": SET, b"AI.TENSORGET": GET}


def pass_commands(client, server):
    with client.makefile("rb") as incoming:
        while header := incoming.readline():
            words = [incoming.read(int(incoming.readline()[1:]) + 2)[:-2] for _ in range(int(header[1:]))]
            if script := SCRIPTS.get(words[0].upper()):
                words = [b"EVAL", script, b"1", *words[1:]]
            server.sendall(b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words))


def pass_replies(client, server):
    while data := server.recv(1 << 18):
        client.sendall(data)


def until_closed(direction, *ends):
    with contextlib.suppress(OSError, ValueError):
        direction(*ends)
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def serve(listener, port):
    while True:
        client = listener.accept()[0]
        try:
            server = socket.create_connection(("127.0.0.1", port))
        except OSError:
            client.close()
            continue
        for end in client, server:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for direction in pass_commands, pass_replies:
            threading.Thread(target=until_closed, args=(direction, client, server), daemon=True).start()


if __name__ == "__main__":
    listeners = {int(port): socket.create_server(("127.0.0.1", 0)) for port in sys.argv[1:]}
    for port, listener in listeners.items():
        threading.Thread(target=serve, args=(listener, port), daemon=True).start()
    print(*(listener.getsockname()[1] for listener in listeners.values()), flush=True)
    sys.stdin.read()  # so that it ends with the tests, however they end
