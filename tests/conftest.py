import asyncio
import gc
import logging
import os
from contextlib import AsyncExitStack, ExitStack, nullcontext
from functools import partial

import pytest

from aiolocks import Locks
from testbed.apps import FRAMEWORKS, app_class
from testbed.processes import until
from testbed.proxy import Proxy
from testbed.servers import Server, leftovers
from testbed.simulated import Link, SimulatedServer
from testbed.stacks import Watchdog
from testbed.virtual import virtual_time

from .kinds import pytest_collection_modifyitems, pytest_generate_tests  # noqa: F401

# Each environment runs the tests of the frameworks that it has.
collect_ignore = [name for name in ("arq", "taskiq") if name not in FRAMEWORKS]

STDERR = pytest.StashKey[int]()
VIRTUAL_LOOP = pytest.StashKey[asyncio.AbstractEventLoop | None]()


def pytest_configure(config):
    # Output is not being captured now, and an xdist worker shares this with its controller.
    config.stash[STDERR] = os.dup(2)
    # A redis-py client that a test or a cancelled framework has dropped complains when it is
    # collected, which may be in any later test.
    logging.getLogger("asyncio").addFilter(lambda r: not r.getMessage().startswith("Unclosed"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """pytest-timeout shows no tasks, and does not watch the teardown of a test that failed."""
    marker, config = item.get_closest_marker("timeout"), item.config
    timeout = marker.args[0] if marker else config.getoption("timeout")
    timeout = float(config.getini("timeout") if timeout is None else timeout)
    if not timeout or config.getoption("usepdb"):
        return (yield)
    # Just before pytest-timeout unwinds the stacks.
    watchdog = Watchdog(item.nodeid, 0.95 * timeout, timeout / 2, config.stash[STDERR])
    try:
        return (yield)
    finally:
        watchdog.stop()


def pytest_unconfigure(config):
    # An xdist worker waits here for the slowest of the others, and xdist sees to its exit.
    if not hasattr(config, "workerinput"):
        Watchdog("the interpreter's exit", 7, 30, config.stash[STDERR])


def pytest_collection_finish():
    gc.freeze()  # or a full collection stalls the event loop for long enough to cost a short lease


def pytest_asyncio_loop_factories(config):
    return {"loop": lambda: config.stash[VIRTUAL_LOOP] or asyncio.new_event_loop()}


@pytest.fixture(autouse=True)
def virtual_loop(request):
    """The test's event loop if it runs on virtual time, and else None."""
    is_virtual = getattr(request, "param", "real") == "virtual"
    with virtual_time() if is_virtual else nullcontext() as loop:
        request.config.stash[VIRTUAL_LOOP] = loop
        yield loop


@pytest.fixture(scope="session")
def shared_server():
    with Server() as server:
        yield server


@pytest.fixture
def server(request, virtual_loop):
    """An empty server. Parametrise it indirectly with settings to get one of the test's own."""
    with ExitStack() as stack:
        if virtual_loop:
            assert not hasattr(request, "param"), "settings need a real server"
            server = SimulatedServer(virtual_loop)
        elif hasattr(request, "param"):
            server = stack.enter_context(Server(*request.param))
        else:
            server = request.getfixturevalue("shared_server")
            server.client.flushall()
        server.companions = stack
        yield server


@pytest.fixture
def proxy(server, virtual_loop):
    """It lasts as long as the server, so that whatever uses it can close in any order."""
    return server.proxy() if virtual_loop else server.companions.enter_context(Proxy(server.port))


@pytest.fixture
def spawn():
    """Takes processes, and kills them when the test ends."""
    with ExitStack() as stack:

        def adopt(process):
            stack.callback(process.kill)
            return process

        yield adopt


@pytest.fixture
async def make_locks(server, caplog):
    """Fails the test if it leaves keys or tasks behind, or an error that nobody handled."""
    before, namespaces = asyncio.all_tasks(), set()
    async with AsyncExitStack() as stack:

        def make(redis=server.url, **options):
            namespaces.add(options.get("namespace", "aiolocks"))
            locks = Locks(redis.client() if isinstance(redis, Link) else redis, **options)
            stack.push_async_callback(locks.aclose)
            return locks

        yield make

    def left():
        tasks = asyncio.all_tasks() - before - {asyncio.current_task()}
        return [*tasks, *(key for each in namespaces for key in leftovers(server, each))]

    try:
        await until(lambda: not left(), timeout=5)
    except TimeoutError:
        pytest.fail(f"left behind: {left()[:10]}")
    assert not [r.getMessage() for r in caplog.get_records("call") if r.name == "asyncio"]


@pytest.fixture
def locks(make_locks):
    return make_locks()


@pytest.fixture
def other(make_locks):
    """The same locks, as another process would have them."""
    return make_locks()


class Events(list):
    def __init__(self, *sources):
        for locks in sources:
            locks.on("*")(self.append)

    def named(self, name):
        return [event for event in self if event.name == name]

    async def wait(self, name, count=1):
        await until(lambda: len(self.named(name)) >= count)
        return self.named(name)[count - 1]


@pytest.fixture
def events(locks):
    return Events(locks)


@pytest.fixture
def errors(caplog):
    """The lines logged as errors so far."""
    return lambda: [r.getMessage() for r in caplog.records if r.levelno >= logging.ERROR]


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture
async def make_app(framework, server, locks, virtual_loop):
    async with AsyncExitStack() as stack:

        def make(locks=locks, url=server.url, framework=framework, **options):
            build = partial(server.app, framework) if virtual_loop else app_class(framework)
            app = build(url, locks, **options)
            stack.push_async_callback(app.close)
            return app

        yield make


@pytest.fixture
def app(make_app):
    return make_app()
