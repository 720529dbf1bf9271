"""One interface over ARQ and Taskiq, so that a job is written once and run on both.

An app registers jobs, sends them and runs workers: in this event loop, or with `stock_worker` as
the framework's own command on a module that builds the same app with `from_environment`.
"""

import json
import os
from importlib import import_module
from importlib.util import find_spec

from aiolocks import Locks

FRAMEWORKS = [name for name in ("arq", "taskiq") if find_spec(name)]

_SETTINGS = "AIOLOCKS_TESTBED"


def app_class(framework):
    return import_module(f"{__name__}.{framework}").App


def environment(framework, url, *, locks_url=None, ttl=30, **options):
    settings = {"framework": framework, "url": url, "locks_url": locks_url or url, "ttl": ttl}
    return {_SETTINGS: json.dumps(settings | {"options": options})}


def from_environment(env=os.environ):
    settings = json.loads(env[_SETTINGS])
    locks = Locks(settings["locks_url"], ttl=settings["ttl"])
    return app_class(settings["framework"])(settings["url"], locks, **settings["options"])


async def stock_workers(count, module, env):
    """Starts the workers of `module`, which has `entry = app.entry()`, and waits for them."""
    app = from_environment(env)
    workers = [app.stock_worker(module, env) for _ in range(count)]
    for worker in workers:
        await worker.says(app.ready)
    return workers
