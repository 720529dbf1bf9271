"""The server in memory answers as a real one does."""

import json
import re
from random import Random

import pytest
from redis.exceptions import ResponseError

from aiolocks.testing.keyspace import Keyspace
from aiolocks.testing.server import Server
from testbed.in_memory import InMemory
from testbed.processes import ROOT

# K is a key, W a word, N a score, B a bound of scores, and I an index.
FORMS = """
GET K; SET K W; SET K 7; SET K W XX KEEPTTL; SET K W KEEPTTL; SET K W PX 100000; SET K W EX 100
SET K W PXAT 1; SET K W PX 0; SETEX K 100 W; PSETEX K 100000 W; INCRBY K 2; EXISTS K K; DEL K K
PEXPIRE K 100000; PEXPIRE K 0; EXPIRE K 100; PTTL K; KEYS *; KEYS [^a]*; KEYS \\[?\\]; DBSIZE
HSET K W W W W; HGET K W; HDEL K W; HLEN K; LPUSH K W; LRANGE K I I; LTRIM K I I
ZADD K N W; ZADD K N W; ZADD K XX N W; ZADD K XX CH N W; ZADD K XX INCR 0 W; ZINCRBY K 1 W
ZREM K W W; ZSCORE K W; ZCARD K; ZCOUNT K B B; ZRANGE K I I; ZRANGE K I I WITHSCORES
ZRANGEBYSCORE K B B; ZRANGEBYSCORE K -inf B LIMIT 1 2; ZREMRANGEBYSCORE K B B
"""
SAMPLES = {
    "K": ["a", "b", "[c]"],
    "W": ["x", "y", "z", "é"],
    "N": ["1", "2", "2.5", "1800000000000001"],
    "B": ["-inf", "+inf", "1", "(1", "2.5", "(2.5"],
    "I": ["0", "1", "2", "-1", "-2", "-8"],
}


@pytest.fixture
def both(shared_server):
    shared_server.client.flushall()
    return shared_server, InMemory(Server(lambda: 1_800_000_000))


def outcome(server, words):
    try:
        reply = server.client.execute_command("EVALSHA", *words)
    except ResponseError as error:
        return "WRONGTYPE" if "WRONGTYPE" in str(error) else "refused"
    return reply


def test_random_commands(both):
    call = (
        "local reply = redis.call(unpack(ARGV)) return type(reply) == 'table' and reply.ok or reply"
    )
    (sha,), chance = {each.client.script_load(call) for each in both}, Random(1)
    forms = [each.split() for each in re.split("[;\n]", FORMS.strip())]
    for _ in range(4000):
        words = [chance.choice(SAMPLES.get(each, [each])) for each in chance.choice(forms)]
        if words[0] == "DBSIZE":  # a real server also counts what has expired unseen
            outcome(both[0], (sha, 0, "EXISTS", *SAMPLES["K"]))
        real, ours = (outcome(each, (sha, 0, *words)) for each in both)
        if words[0] == "KEYS":
            real, ours = sorted(real), sorted(ours)
        elif words[0] == "PTTL":
            real, ours = min(real, 1), min(ours, 1)
        assert ours == real, words
    tried = {form[0] for form in forms} | {"SCAN", "FLUSHALL"}
    assert tried == {name for name in vars(Keyspace) if name.isupper()}


@pytest.mark.parametrize(
    "expression",
    [
        "cjson.encode({ {}, { 1, false, 'é\"' }, { a = 0.1 + 0.2 }, 2^53 })",
        'cjson.decode(\'[{"a": [1.5, "é"]}, false]\')[1].a',
        "{ string.byte(cmsgpack.pack({}, { 1, 'é' }, { a = 2^52 }, false), 1, -1) }",
        "cjson.encode({ cmsgpack.unpack(cmsgpack.pack({ { a = 0.5 } }, false, { ['7'] = {} })) })",
        "{ redis.pcall('GET', 'none'), 1.9, true, redis.sha1hex('é') }",
        "{ (pcall(cmsgpack.unpack, '\\146')), (pcall(redis.call, 'HLEN')) }",
    ],
)
def test_what_a_script_is_given(both, expression):
    (sha,) = {each.client.script_load(f"return {expression}") for each in both}
    real, ours = (outcome(each, (sha, 0)) for each in both)
    if expression.startswith("cjson.encode"):
        real, ours = json.loads(real), json.loads(ours)
    assert ours == real != "refused"


def test_it_has_every_command_that_the_scripts_use():
    source = "".join(path.read_text() for path in ROOT.glob("aiolocks/**/*.lua"))
    used = set(re.findall(r"(?:call|write)[(,] ?'([A-Z]+)'", source))
    assert len(used) > 20 and used <= {*vars(Keyspace), *vars(Server)}
