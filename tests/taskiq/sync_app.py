import os
import time

from redis import Redis

from aiolocks import current_lease
from testbed.apps import from_environment


def build(env):
    app = from_environment(env)
    redis = Redis.from_url(app.url)

    def work(n: int, wait: bool = False):
        """Returns how many ran at once, and whether the lease was lost."""
        together = redis.incr("inside")
        redis.rpush("started", n)
        while wait and not redis.exists("finish") and not current_lease().lost:
            time.sleep(0.01)
        time.sleep(0.005)
        redis.decr("inside")
        return together, current_lease().lost

    work.__qualname__ = "work"  # a process pool finds it by name
    rules = (app.locks.unique(), app.locks.without_overlapping("k", shared=True))
    app.work = app.job(*rules)(work)
    return app


if "AIOLOCKS_TESTBED" in os.environ:
    entry = build(os.environ).entry()
