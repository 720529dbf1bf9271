"""A simulated process: its event loop, its route to Redis, its `Locks` and its program."""

import asyncio
from functools import partial
from importlib import import_module
from zlib import crc32

from aiolocks import Locks
from aiolocks.locks import space_of
from aiolocks.store.layout import Layout

from ..promises.program import Program, unspelt
from .network import Route
from .world import Loop


class SameShards(Layout):
    """A renamed key stays in its shard, so that its name is all that changes."""

    def shard(self, key):
        return super().shard(unspelt(key))


def queue_of(run):
    """The framework's side: see arq_queue.py and taskiq_queue.py."""
    return import_module(f"{__package__}.{run.plan.framework}_queue").Queue(run)


class Host:
    def __init__(self, run, role, number, version):
        self.run, self.role, self.name, self.version = run, role, f"{role}.{number}", version
        self.is_worker = role in run.plan.workers
        self.loop = Loop(run.world, self._on_error)
        self.route = Route(run.redis, run.world.later, self.latency)
        self.locks = Locks(self.route.client(), ttl=run.plan.application.ttl)
        space_of(self.locks).layout = SameShards("aiolocks")
        self.app = run.queue.app(self)
        self.stop_requested = asyncio.Event()
        self.program = Program(
            self.app,
            run.plan.application,
            version,
            self.record,
            run.runs.__getitem__,
            run.plan.mirrored,
        )
        self.record("up", version=version, slots=run.plan.slots * self.is_worker)
        if self.is_worker:
            self.record("ready")
            self.loop.spawn(self._work())

    def latency(self, sender=""):
        """A hash, not a draw: versions of asyncio order the sends of one instant differently."""
        plan, now = self.run.plan, self.run.world.now
        share = crc32(f"{plan.seed} {self.name} {sender} {now}".encode()) / 2**32
        return plan.latency * (1 + share) / 2

    def record(self, what, **fields):
        if self.loop.state != "dead":
            self.run.record(what, process=self.name, **fields)

    def stop(self):
        """As at SIGTERM. A client just gets no more calls."""
        if self.is_worker and not self.stop_requested.is_set():
            self.record("stopping")
            self.stop_requested.set()

    def kill(self):
        self.record("down")
        self.loop.kill()
        self.route.go_down()
        self.run.queue.host_is_gone(self)

    def end_lull(self):
        """Go back to the usual heartbeats and polls, which were put off."""
        for state in space_of(self.locks).loop_states.values():
            self.loop.call_soon(state.catch_up)
            for inbox in state.inboxes:
                self.loop.call_soon(partial(inbox.look_in, 0))

    def note_leftovers(self):
        for state in space_of(self.locks).loop_states.values():
            for what, items in (("a waiter", state.waiters), ("a renewal", state.renewer.kept)):
                if items:
                    self.record("left", key=what)

    async def _work(self):
        try:
            await self.run.queue.work(self)
        except Exception as error:
            self._on_error({"message": "the worker crashed", "exception": error})
        self.kill()

    def _on_error(self, context):
        error = context.get("exception")
        # Taskiq leaves an acknowledgement that fails to asyncio's log.
        if type(error) is not ConnectionError:
            self.record("error", text=f"{context['message']}: {error!r}")
