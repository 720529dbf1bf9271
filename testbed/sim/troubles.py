"""What goes wrong in a run. Each trouble is a generator that yields the seconds that it waits."""

TRAP_LASTS = 15.0  # how long a trouble waits for the operation that it strikes after


class Troubles:
    def __init__(self, run):
        self.run, self.world, self.redis = run, run.world, run.redis
        self.active = 0
        self.ended_at = 0.0

    def begin(self, trouble):
        self.active += 1
        host = self.run.hosts.get(trouble.target)
        if not trouble.operation:
            self._step(self._play(trouble, host))
            return

        passes = iter(range(trouble.passes))

        def strike(connection):
            if next(passes, None) is not None:
                host.route.traps.append(trap)
                return
            timer.cancel()
            if trouble.kind == "lost reply":
                connection.sever()
            self._step(self._play(trouble, host))

        def give_up():
            host.route.traps.remove(trap)
            self._step(iter(()))

        host.route.traps.append(trap := (trouble.operation, strike))
        timer = self.world.later(TRAP_LASTS, give_up)

    def _step(self, steps):
        if (seconds := next(steps, None)) is not None:
            self.world.later(seconds, self._step, steps)
        else:
            self.active, self.ended_at = self.active - 1, self.world.now

    def _play(self, trouble, host):
        if host is None or host.loop.state == "running" or trouble.kind == "lost reply":
            yield from getattr(self, trouble.kind.replace(" ", "_"))(trouble, host)

    def _record(self, kind, began, host=None, **details):
        self.run.record("trouble", process=host and host.name, kind=kind, began=began, **details)

    def _lasting(self, kind, seconds, host=None, **details):
        began = self.world.now
        yield seconds
        self._record(kind, began, host, **details)

    # The network

    def slow(self, trouble, host):
        host.route.delay += trouble.amount
        yield from self._lasting("slow", trouble.seconds, host, delay=host.route.delay)
        host.route.delay = max(host.route.delay - trouble.amount, 0)

    def lost_reply(self, trouble, host):
        yield from self._lasting("lost reply", 0, host, operation=trouble.operation)

    def lost_notices(self, trouble, host):
        host.route.loses_notices = True
        yield from self._lasting("lost notices", trouble.seconds, host)
        host.route.loses_notices = False

    def cut(self, trouble, host):
        host.route.go_down()
        yield from self._lasting("cut", trouble.seconds, host)
        host.route.come_back()

    def silence(self, trouble, host):
        host.route.silent = True
        yield from self._lasting("silence", trouble.seconds, host)
        host.route.come_back()

    def broker_cut(self, trouble, host):
        """Acknowledgements are lost, and the broker delivers those messages again."""
        mends = [self.run.queue.cut(each) for each in ([host] if host else self.run.living())]
        yield from self._lasting("broker cut", trouble.seconds, host)
        for mend in mends:
            mend()

    # Processes

    def kill(self, trouble, host):
        host.kill()
        self._record("kill", self.world.now, host)
        yield trouble.seconds
        self.run.succeed(host)

    def freeze(self, trouble, host):
        host.loop.freeze()
        yield from self._lasting("freeze", trouble.seconds, host)
        host.loop.thaw()

    def restart(self, trouble, host):
        host.stop()
        yield from self._lasting("restart", trouble.seconds, host)
        self.run.succeed(host)

    def deploy(self, trouble, _):
        """The workers first, as the manual asks."""
        began, self.run.version = self.world.now, int(trouble.amount)
        for role in self.run.plan.workers + self.run.plan.clients:
            host = self.run.hosts[role]
            host.stop()
            yield trouble.seconds / 4
            self.run.succeed(host)
        self._record("deploy", began)

    # Redis

    def outage(self, trouble, _, keyspace=None):
        self.redis.stop()
        yield from self._lasting("outage", trouble.seconds)
        self.redis.start(keyspace)

    def empty_restart(self, trouble, _):
        began = self.world.now
        yield from self.outage(trouble, None)
        self.run.record("forgotten", ids=self.run.queue.parked_only_in(self.redis.server.keyspace))
        self.redis.start_empty()
        self._record("forgetting", began, lost="everything")

    def failover(self, trouble, _):
        began, replica = self.world.now, self.redis.snapshot()
        yield trouble.amount
        yield from self.outage(trouble._replace(seconds=trouble.seconds / 4), None, replica)
        self._record("forgetting", began, lost=f"{trouble.amount:g} s")

    def clock_step(self, trouble, _):
        self.redis.clock_error -= trouble.amount
        yield from self._lasting("clock step", 0, back=trouble.amount)
