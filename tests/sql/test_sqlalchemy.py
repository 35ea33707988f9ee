"""A FastAPI app that uses SQLAlchemy's ORM and connection pool, both blocking and async."""

import asyncio
import linecache
from contextlib import suppress
from functools import partial

import httpx
import pytest

import retrylab

UNCONSTRAINED_SCHEMA = "CREATE TABLE orders (id TEXT PRIMARY KEY, key TEXT)"
UNIQUE_KEY_SCHEMA = "CREATE TABLE orders (id TEXT PRIMARY KEY, key TEXT UNIQUE)"
DIALECTS = [
    "sqlite",
    "sqlite+aiosqlite",
    "postgresql+psycopg",
    "postgresql+psycopg_async",
    "postgresql+asyncpg",
]


def make_app(url, options, process):
    import uuid

    from fastapi import FastAPI
    from sqlalchemy import create_engine, orm, select
    from sqlalchemy.exc import IntegrityError
    from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

    class Base(orm.DeclarativeBase):
        pass

    class Order(Base):
        __tablename__ = "orders"
        id: orm.Mapped[str] = orm.mapped_column(primary_key=True, default=lambda: uuid.uuid4().hex)
        key: orm.Mapped[str]

    app = FastAPI()
    if "aio" in url.split(":")[0] or "async" in url.split(":")[0]:
        engine = create_async_engine(url, **options)

        @app.post("/orders/{key}")
        async def create_order_async(key: str):
            async with AsyncSession(engine) as session:
                if not await session.scalar(select(Order).filter_by(key=key)):
                    with suppress(IntegrityError):
                        session.add(Order(key=key))
                        await session.commit()
    else:
        engine = create_engine(url, **options)

        @app.post("/orders/{key}")
        def create_order_blocking(key: str):
            with orm.Session(engine) as session:
                if not session.scalar(select(Order).filter_by(key=key)):
                    with suppress(IntegrityError):
                        session.add(Order(key=key))
                        session.commit()

    return app


@pytest.fixture(params=DIALECTS)
def shop_factory(request, require_dependency):
    for module in ("fastapi", "sqlalchemy", "aiosqlite"):
        require_dependency(module=module)
    server = request.getfixturevalue("postgres_url") if "postgresql" in request.param else None

    def serve_shop(world, schema, instances=2, **options):
        db = world.database(schema, server=server)
        url = f"{request.param}:{db.url.partition(':')[2]}"
        world.serve("shop", partial(make_app, url, options), instances=instances)
        return db

    return serve_shop


async def post_order_with_retries(world, key="a"):
    for _ in range(9):
        with suppress(httpx.TransportError):
            if (await world.client("shop", timeout=2).post(f"/orders/{key}")).is_success:
                return
        await asyncio.sleep(1)


def explore_order_scenario(shop_factory, schema, faults):
    async def scenario(world):
        db = shop_factory(world, schema)
        await post_order_with_retries(world)
        await world.settle()
        assert db.query("SELECT key FROM orders") == [("a",)], "Expected exactly one order."

    return retrylab.explore(scenario, 1, faults=faults)


def test_explore_reports_check_then_insert_race_at_app_source_line(shop_factory):
    run = explore_order_scenario(shop_factory, UNCONSTRAINED_SCHEMA, ["stall"]).counterexample
    assert str(run.plan) == "stall at shop sql INSERT orders #1"
    insert = next(event for event in run.trace if event.text.startswith("INSERT"))
    assert "session.commit()" in linecache.getline(*insert.where)


def test_explore_finds_no_race_with_unique_constraint(shop_factory):
    result = explore_order_scenario(
        shop_factory, UNIQUE_KEY_SCHEMA, ["stall", "crash", "drop-store-reply"]
    )
    assert result.ok, result


def test_exhausted_pool_blocks_in_virtual_time(shop_factory):
    async def scenario(world):
        db = shop_factory(world, UNIQUE_KEY_SCHEMA, instances=1, pool_size=1, max_overflow=0)
        await asyncio.gather(*(post_order_with_retries(world, key) for key in "abc"))
        return db.query("SELECT key FROM orders ORDER BY key"), len(world.requests())

    run = retrylab.run(scenario)
    assert run.value == ([("a",), ("b",), ("c",)], 3), run


@pytest.mark.parametrize("statement", ["CREATE TABLE t (n INT)", "CREATE nonsense"])
def test_async_engine_works_as_first_blocking_call_of_scenario(statement, require_dependency):
    require_dependency(module="aiosqlite")
    require_dependency(module="sqlalchemy")
    from sqlalchemy.exc import OperationalError
    from sqlalchemy.ext.asyncio import create_async_engine

    async def scenario(world):
        db = world.database()
        engine = create_async_engine(f"sqlite+aiosqlite:///{db.path}")
        with suppress(OperationalError):
            async with engine.begin() as connection:
                await connection.exec_driver_sql(statement)
        return len(db.query("SELECT * FROM sqlite_master"))

    assert retrylab.run(scenario).value == (1 if "TABLE" in statement else 0)
