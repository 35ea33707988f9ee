import pickle
import sqlite3

from starlette.responses import Response

import retrylab
from retrylab.core.trace import DataField, Event, StoreEvent


async def scenario(world):
    async def main(process):
        process.note("hello")
        await process.step("load")
        await process.effect("mail")
        await process.redis.get("sent")
        with sqlite3.connect(db.path) as sql:
            sql.execute("INSERT INTO orders VALUES (1)")
        await process.client("shop").get("/")

    db = world.database("CREATE TABLE orders (n)")
    world.serve("shop", lambda process: Response("hello"))
    await world.spawn("agent", main)


def test_event_classes_declare_their_data_fields_and_are_picklable():
    plans = [
        "stall at agent step load; crash at agent effect mail; delay at shop GET /",
        "skew at agent start; slow at agent step load; cancel at agent effect mail; "
        "terminate at agent redis GET; cut-response at shop GET /",
    ]

    async def run_and_settle(world):
        try:
            await scenario(world)
        finally:
            await world.settle()

    trace = [event for plan in plans for event in retrylab.run(run_and_settle, plan).trace]
    kinds = {*Event.__subclasses__(), *StoreEvent.__subclasses__()} - {StoreEvent}
    assert {type(event) for event in trace} >= {
        event_class for event_class in kinds if event_class.__module__ == Event.__module__
    }
    for event in trace:
        kind = type(event)
        declared = [name for name in dir(kind) if isinstance(getattr(kind, name), DataField)]
        assert set(declared) - {"ends_call", "subject"} == set(event.data)  # Both are optional.
        assert all(getattr(event, name) == value for name, value in event.data.items())
        assert event.kind == event.KIND
    assert pickle.loads(pickle.dumps(trace)) == trace
