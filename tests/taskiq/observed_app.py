"""As a user would write it: our listener is imported and built above Taskiq's middleware."""

import os
from pathlib import Path

from taskiq import PrometheusMiddleware

from aiolocks.metrics.prometheus import PrometheusListener
from testbed.apps import from_environment


def build(env):
    app = from_environment(env)

    @app.job(app.locks.without_overlapping("k", shared=True, backoff=600))
    async def job():
        return os.getpid()

    @app.job(app.locks.without_overlapping("k", shared=True, on_busy="skip"))
    async def skipper():
        pass

    app.jobs = job, skipper
    return app


def entry():
    app = build(os.environ)
    app.locks.on("*")(PrometheusListener())
    folder, port = Path(os.environ["METRICS_FOLDER"]), int(os.environ["METRICS_PORT"])
    app.broker.add_middlewares(PrometheusMiddleware(folder, port, "127.0.0.1"))
    return app.entry()
