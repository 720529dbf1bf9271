"""Messages that are parked: Taskiq's own receiver, on a simulated broker."""

import asyncio
from io import BytesIO
from math import inf

from msgpack import Unpacker
from taskiq.brokers.inmemory_broker import InmemoryResultBackend

from ..apps.taskiq import App
from ..promises.program import describe
from . import broker


class Queue:
    def __init__(self, run):
        self._run, self._results = run, {}
        self._server = broker.Queue(run.world.later, run.plan.ack_wait)

    @property
    def is_empty(self):
        return not (self._server.ready or self._server.unacknowledged)

    def app(self, host):
        plan, results = self._run.plan, _Results(host, self._results)
        terms = {"slots": plan.slots, "park": plan.park, "results": results}
        return App(None, host.locks, broker=self._server.broker(host.latency), **terms)

    async def work(self, host):
        await host.app.start_worker()
        ((stop, running),) = host.app.workers
        asked = asyncio.create_task(host.stop_requested.wait())
        await asyncio.wait([running, asked], return_when=asyncio.FIRST_COMPLETED)
        stop.set()
        self._note_hidden(host, inf)  # what it does not finish is its own until it hangs up
        await running
        self._note_hidden(host, self._server.ack_wait)
        await host.app.broker.shutdown()

    def host_is_gone(self, host):
        self._note_hidden(host, self._server.ack_wait)
        host.app.broker.go_down()

    def cut(self, host):
        self.host_is_gone(host)
        return host.app.broker.come_back

    def parked_only_in(self, keyspace):
        messages = (
            keyspace.values[name].encode("latin-1") for name in keyspace.KEYS("*:message:*")
        )
        return [list(Unpacker(BytesIO(each), raw=True))[3].decode() for each in messages]

    def end_lull(self):
        """A broker is not polled."""

    def _note_hidden(self, host, seconds):
        server, connection = self._server, host.app.broker.connection
        ids = [each.job_id for each, taker in server.unacknowledged.items() if taker is connection]
        if ids and seconds:
            self._run.record("hidden", ids=ids, seconds=seconds)


class _Results(InmemoryResultBackend):
    def __init__(self, host, results):
        super().__init__(max_stored_results=-1)
        self._host, self.results = host, results

    async def set_result(self, task_id, result):
        await super().set_result(task_id, result)
        self._host.record("ended", id=task_id, **(describe(result.error) if result.is_err else {}))
