"""Twenty tasks add to one balance, and none of their updates is lost.

REDIS_URL=redis://localhost:6379 python examples/plain_lock.py
"""

import asyncio
import os

from aiolocks import Locks

locks = Locks(os.environ["REDIS_URL"])
balances = {42: 0}


async def deposit(account_id: int, amount: int) -> None:
    async with locks.lock(f"account:{account_id}"):
        balance = balances[account_id]
        await asyncio.sleep(0.001)  # where a database would be
        balances[account_id] = balance + amount


async def main() -> None:
    await asyncio.gather(*(deposit(42, 5) for _ in range(20)))
    print("balance:", balances[42])


asyncio.run(main())
