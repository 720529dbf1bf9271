"""The tables, and the statements that the fence guards."""

import os

from sqlalchemy import BigInteger, ForeignKey, update
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

engine = create_async_engine(os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///service.sqlite3"))
Session = async_sessionmaker(engine, expire_on_commit=False)


class Base(DeclarativeBase):
    type_annotation_map = {int: BigInteger}  # a fence does not fit in 32 bits


class Account(Base):
    __tablename__ = "accounts"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    name: Mapped[str] = mapped_column(default="")
    balance: Mapped[int] = mapped_column(default=0)
    fence: Mapped[int] = mapped_column(default=0)


class Webhook(Base):
    __tablename__ = "webhooks"

    id: Mapped[str] = mapped_column(primary_key=True)
    account_id: Mapped[int] = mapped_column(ForeignKey("accounts.id"))
    amount: Mapped[int]
    applied: Mapped[bool] = mapped_column(default=False)


class Transfer(Base):
    __tablename__ = "transfers"

    id: Mapped[str] = mapped_column(primary_key=True)
    outcome: Mapped[str]


class Word(Base):
    """The search index."""

    __tablename__ = "words"

    word: Mapped[str] = mapped_column(primary_key=True)
    account_id: Mapped[int] = mapped_column(primary_key=True)


class StaleFence(Exception):
    """A later holder of the lock has been here."""


async def stamp_account(session: AsyncSession, account_id: int, fence: int) -> int:
    """Shuts out every earlier holder, and returns the balance."""
    mine = update(Account).where(Account.id == account_id, Account.fence <= fence)
    balance = await session.scalar(mine.values(fence=fence).returning(Account.balance))
    if balance is None:
        raise StaleFence(account_id)
    return balance


async def save_balance(webhook: Webhook, balance: int, fence: int) -> None:
    mine = update(Account).where(Account.id == webhook.account_id, Account.fence == fence)
    async with Session.begin() as session:
        if await session.scalar(mine.values(balance=balance).returning(Account.id)) is None:
            raise StaleFence(webhook.account_id)
        await session.execute(update(Webhook).where(Webhook.id == webhook.id).values(applied=True))
