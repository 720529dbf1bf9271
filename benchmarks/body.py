"""What every job of the benchmark does, whichever framework runs it."""

import asyncio
import os
import time


class Body:
    def __init__(self, log, redis):
        self.log, self.redis = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), redis

    async def __call__(self, kind, seconds, trips):
        began = time.monotonic()
        for _ in range(trips):
            await self.redis.incr("work")
        if seconds:
            await asyncio.sleep(seconds)
        line = f"{kind} {began} {time.monotonic()} {os.getpid()} {time.process_time()}\n"
        os.write(self.log, line.encode())
