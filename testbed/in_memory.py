"""The server in memory, with the parts of `servers.Server` that tests use to look inside."""

from redis.exceptions import ResponseError

from aiolocks.testing.keyspace import Refusal
from aiolocks.testing.server import Server


class InMemory:
    def __init__(self, server=None):
        self.server, self.client = server or Server(), self

    def do(self, *command):
        words = [each if type(each) is bytes else str(each).encode() for each in command]
        reply = self.server.do(*[each.decode("latin-1") for each in words])
        if isinstance(reply, Refusal):
            raise ResponseError(str(reply))
        return _decoded(reply)

    execute_command = do

    def script_load(self, source):
        return self.do("SCRIPT", "LOAD", source)

    def evalsha(self, *words):
        return self.do("EVALSHA", *words)

    def flushall(self):
        self.do("FLUSHALL")

    def keys(self, pattern="*"):
        return self.do("KEYS", pattern)

    def scan_iter(self, pattern, count=None):
        return self.keys(pattern)

    def get(self, key):
        return self.do("GET", key)

    def delete(self, *keys):
        return self.do("DEL", *keys)

    def set(self, key, value):
        return self.do("SET", key, value)

    def exists(self, *keys):
        return self.do("EXISTS", *keys)

    def zcard(self, key):
        return self.do("ZCARD", key)

    def zrange(self, key, first, last, *, withscores):
        rows = self.do("ZRANGE", key, first, last, "WITHSCORES")
        return list(zip(rows[::2], map(float, rows[1::2]), strict=True))

    def pttl(self, key):
        return self.do("PTTL", key)

    def ttl(self, key):
        return left if (left := self.pttl(key)) < 0 else round(left / 1000)

    def dump(self, key):
        value = self.server.keyspace.values.get(key)
        return repr(getattr(value, "rows", value))


def _decoded(reply):
    if type(reply) is list:
        return [_decoded(each) for each in reply]
    return reply.encode("latin-1").decode(errors="replace") if type(reply) is str else reply
