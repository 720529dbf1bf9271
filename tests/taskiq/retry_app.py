import os
import time

from redis import Redis

from aiolocks import RetryAfter
from testbed.apps import from_environment


def build(env):
    app = from_environment(env)
    redis = Redis.from_url(app.url)

    def refused(n: int):
        """Is told twice to wait. Returns when each of its runs began."""
        if redis.rpush(f"runs:{n}", time.time()) <= 2:
            raise RetryAfter(0.3)
        return [float(each) for each in redis.lrange(f"runs:{n}", 0, -1)]

    def hopeless():
        raise RetryAfter(0.1)

    rate = app.locks.rate_limited(limit=100, per=0.1, backoff=600)
    bounded = app.locks.rate_limited(limit=100, per=0.1, max_wait=0.3)
    for body, rule in ((refused, rate), (hopeless, bounded)):
        body.__qualname__ = body.__name__  # a process pool finds it by name
        rules = (app.locks.unique(), app.locks.without_overlapping(), rule)
        setattr(app, body.__name__, app.job(*rules)(body))
    return app


if "AIOLOCKS_TESTBED" in os.environ:
    entry = build(os.environ).entry()
