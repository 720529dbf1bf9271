"""A worker to stop or kill in the middle of an ordered job, and a broker for `requeue`."""

import asyncio
import os

from testbed.apps import from_environment

app = from_environment()


@app.job(app.locks.without_overlapping("k", shared=True, ordered=True), tries=3)
async def pay(n: int):
    print(f"paying {n}")
    if "HANG" in os.environ:
        await asyncio.Event().wait()


entry = app.entry()
