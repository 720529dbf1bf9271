"""Flow control at scale, on two stock workers with one try each. Each trial returns what it saw."""

import argparse
import asyncio
import os
import random
import time
from collections import Counter, defaultdict
from contextlib import asynccontextmanager

from redis.asyncio import Redis

from aiolocks import RetryAfter

from .apps import FRAMEWORKS, environment, from_environment, stock_workers
from .processes import exit_on_sigterm, until
from .servers import Server

MODULE = "testbed.flow"
EACH, IN_ALL, GRACE, RETRY_AFTER = 20, 100, 0.05, 1.0


def build(env):
    app = from_environment(env)
    locks, redis = app.locks, Redis.from_url(app.url, max_connections=1000)

    @app.job(
        locks.rate_limited("tenant:{tenant}", limit=EACH, per=1, shared=True),
        locks.rate_limited("api", limit=IN_ALL, per=1, shared=True),
    )
    async def call_api(port: int, tenant: int, n: int):
        began = time.monotonic()
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"{tenant} {n} {began}\n".encode())
        status, _, retry_after = (await reader.readline()).partition(b" ")
        writer.close()
        if status == b"429":
            raise RetryAfter(float(retry_after))

    @app.job(locks.debounced("{doc}", quiet=0.3, max_delay=1.5))
    async def reindex(doc: int):
        began, version = time.monotonic(), await redis.get(f"version:{doc}")
        await asyncio.sleep(0.05)
        await redis.rpush("indexed", f"{doc} {int(version)} {began} {time.monotonic()}")

    async def move(changes):
        seen = {account: int(await redis.get(f"account:{account}")) for account in changes}
        await asyncio.sleep(0.001)
        await redis.mset({f"account:{a}": seen[a] + change for a, change in changes.items()})

    @app.job(locks.without_overlapping(["account:{source}", "account:{target}"], shared=True))
    async def transfer(source: int, target: int, amount: int):
        await move({source: -amount, target: amount})
        await redis.incr("done")

    @app.job(locks.without_overlapping("account:{account}", shared=True))
    async def deposit(account: int):
        await move({account: 1})
        await redis.incr("done")

    app.jobs = {"call": call_api, "reindex": reindex, "transfer": transfer, "deposit": deposit}
    app.redis, app.move = redis, move
    return app


@asynccontextmanager
async def station(framework, server, **options):
    env = environment(framework, server.url, **options)
    app = build(env)
    app.env, app.stock = env, await stock_workers(2, MODULE, env)
    try:
        yield app
    finally:
        for worker in app.stock:
            worker.kill()
        await app.close()
        await app.locks.aclose()
        await app.redis.connection_pool.disconnect()


class Api:
    """Counts calls by their arrival. With `refusals`, it answers some with 429."""

    def __init__(self, refusals):
        self.calls, self.served, self.pauses = [], {}, []
        self._refusals = refusals

    async def answer(self, reader, writer):
        tenant, n, began = (await reader.readline()).split()
        self.calls.append((now := time.monotonic(), int(tenant), float(began)))
        if len(self.calls) in self._refusals:
            self.pauses.append(now)
            writer.write(b"429 %f\n" % RETRY_AFTER)
        else:
            self.served[int(n)] = now, int(tenant)
            writer.write(b"200\n")
        writer.close()

    def most_in_a_window(self, tenant=None):
        times = [at for at, whose, _ in self.calls if tenant in (None, whose)]
        return max(sum(start <= at < start + 1 - GRACE for at in times) for start in times)


async def limited_api(framework, server, jobs=1000, refusals=0, skewed=True):
    """Tenant 0 has half of the jobs and is sent first, and tenant 9 has five."""
    chance = random.Random(1)
    tenants = [n % 10 for n in range(jobs)]
    if skewed:
        tenants = [0] * (jobs // 2) + [9] * 5 + [1 + n % 8 for n in range(jobs // 2 - 5)]
    api = Api(set(chance.sample(range(1, jobs), refusals)))
    listener = await asyncio.start_server(api.answer, "127.0.0.1", 0, backlog=1000)
    async with listener, station(framework, server) as app:
        port, sent = listener.sockets[0].getsockname()[1], {}
        for n, tenant in enumerate(tenants):
            await app.send(app.jobs["call"], port, tenant, n)
            sent[tenant] = time.monotonic()
        await until(lambda: len(api.served) == jobs, timeout=jobs / EACH + refusals + 40, every=0.1)
    # The first window's calls take no time, so the run can be one window short of jobs / rate.
    windows = max(-(-jobs // IN_ALL), -(-max(Counter(tenants).values()) // EACH)) - 1
    times, since = [at for at, *_ in api.calls], api.pauses
    return {
        "most for one tenant": max(map(api.most_in_a_window, set(tenants))),
        "most in all": api.most_in_a_window(),
        "share of the allowed rate": round(windows / (max(times) - min(times)), 3),
        "small tenant's wait": max(at for at, t in api.served.values() if t == 9) - sent[9],
        "calls in a pause": sum(
            at + GRACE < began < at + RETRY_AFTER for at in since for _, _, began in api.calls
        ),
    }


async def edits(framework, server, count=1000, documents=20):
    # Each framework's own way of bringing back a killed worker's jobs, made quick.
    quick = {"arq": {"job_timeout": 2}, "taskiq": {"idle_timeout": 2000}}[framework]
    async with station(framework, server, ttl=2, **quick) as app:
        second = build(app.env)

        async def produce(producer, seed):
            chance = random.Random(seed)
            for n in range(count // 2):
                if (seed, n) == (0, count // 4):
                    app.stock.pop().kill()
                await app.redis.incr(f"version:{(doc := chance.randrange(documents))}")
                await producer.send(producer.jobs["reindex"], doc)
                await asyncio.sleep(0.01)

        def runs():
            found = defaultdict(list)
            for doc, version, began, ended in map(
                str.split, server.client.lrange("indexed", 0, -1)
            ):
                found[doc].append((float(began), float(ended), version))
            return found

        def all_are_current():
            latest = {doc: each[-1][2] for doc, each in runs().items()}
            docs = map(str, range(documents))
            return all(latest.get(doc) == server.client.get(f"version:{doc}") for doc in docs)

        await asyncio.gather(produce(app, 0), produce(second, 1))
        await second.close()
        await second.locks.aclose()
        await until(all_are_current, timeout=40, every=0.1)
    pairs = [pair for each in runs().values() for pair in zip(each, each[1:], strict=False)]  # noqa: RUF007
    return {
        "runs": sum(map(len, runs().values())),
        "overlaps": sum(later[0] < earlier[1] for earlier, later in pairs),
    }


async def transfers(framework, server, count=2000, accounts=10):
    """With a deposit for every tenth transfer, and as many transfers made in place."""
    chance, extra = random.Random(2), count // 10
    server.client.mset({f"account:{n}": 1000 for n in range(accounts)})
    async with station(framework, server) as app:

        async def in_place():
            for _ in range(extra):
                pair = chance.sample(range(accounts), 2)
                async with app.locks.lock_all([f"account:{n}" for n in pair]):
                    await app.move({pair[0]: -3, pair[1]: 3})

        began, plain = time.monotonic(), asyncio.create_task(in_place())
        for n in range(count):
            await app.send(app.jobs["transfer"], *chance.sample(range(accounts), 2), n % 50)
            if n % 10 == 0:
                await app.send(app.jobs["deposit"], chance.randrange(accounts))
        await until(lambda: server.client.get("done") == str(count + extra), 100, every=0.1)
        await plain
    total = sum(int(server.client.get(f"account:{n}")) for n in range(accounts))
    return {"missing": 1000 * accounts + extra - total, "seconds": time.monotonic() - began}


TRIALS = {
    "skewed": limited_api,
    "even": lambda *where: limited_api(*where, skewed=False),
    "refused": lambda *where: limited_api(*where, refusals=8, skewed=False),
    "edits": edits,
    "transfers": transfers,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=FRAMEWORKS)
    parser.add_argument("trials", nargs="*", help=f"any of: {', '.join(TRIALS)}")
    args = parser.parse_args()
    exit_on_sigterm()
    for name in args.trials or TRIALS:
        with Server() as server:
            print(name, asyncio.run(TRIALS[name](args.framework, server)), flush=True)


if __name__ == "__main__":
    main()
elif "AIOLOCKS_TESTBED" in os.environ:
    entry = build(os.environ).entry()
