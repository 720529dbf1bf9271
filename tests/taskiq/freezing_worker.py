"""The example's worker, frozen just as a write leaves it."""

import asyncio
import os
import signal

from service import db
from service.worker import broker

save_balance = db.save_balance
__all__ = ["broker"]


async def write_that_cannot_be_recalled(*args):
    try:
        await save_balance(*args)
    except db.StaleFence:
        print("the database refused the write")


async def freeze_and_save(*args):
    db.save_balance = save_balance
    write = asyncio.create_task(write_that_cannot_be_recalled(*args))
    print("freezing")
    os.kill(os.getpid(), signal.SIGSTOP)
    await asyncio.shield(write)


db.save_balance = freeze_and_save
