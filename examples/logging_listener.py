"""Logs each event in a form of your own.

REDIS_URL=redis://localhost:6379 python examples/logging_listener.py
"""

import asyncio
import logging
import os

from aiolocks import Event, Locks, Skipped

logging.basicConfig(level=logging.INFO, format="%(name)s: %(message)s")
log = logging.getLogger("shop")
locks = Locks(os.environ["REDIS_URL"])


@locks.on("*")
def log_every_event(event: Event) -> None:
    log.info("%s %r", event.name, event.key)


@locks.on("skipped")
async def log_skip(event: Skipped) -> None:
    log.warning("%s was not run: %s", event.job, event.reason)


@locks.without_overlapping("stock", shared=True, on_busy="skip")
async def count_stock() -> None:
    await asyncio.sleep(0.1)


async def main() -> None:
    async with locks:
        await asyncio.gather(count_stock(), count_stock(), return_exceptions=True)


asyncio.run(main())
