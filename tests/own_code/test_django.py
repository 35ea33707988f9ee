"""Tests of an unmodified Django project with the admin, a custom user model and REST framework."""

from pathlib import Path

import pytest

import retrylab

SCHEMA = "CREATE TABLE orders_order (id INTEGER PRIMARY KEY, key TEXT)"


@pytest.fixture(params=["store.wsgi:application", "store.asgi:application"])
def import_string(request, require_dependency, monkeypatch):
    require_dependency(module="rest_framework")
    monkeypatch.chdir(Path(__file__).parent / "apps")
    return request.param


def test_django_settings_cache_and_signals_are_isolated_per_instance(import_string):
    async def scenario(world):
        db = world.database(SCHEMA)
        for name in "ab":
            world.serve(name, import_string, env={"DB": db.path, "GREETING": name})
        observations = []
        for index, name in enumerate("aba"):
            client = world.client(name)
            response = await client.post("/orders", json={"key": f"k{index}"})
            visit_count = (await client.get("/visits")).json()["visits"]
            observations.append((response.headers["Greeting"], response.json(), visit_count))
        assert (await client.get("/count")).json() == {"orders": 3}
        assert "Django administration" in (await client.get("/admin/login/")).text
        return observations

    for _ in range(2):
        run = retrylab.run(scenario)
        assert run.ok, run
        assert run.value == [("a", ["k0"], 1), ("b", ["k1"], 1), ("a", ["k0", "k2"], 2)]


def test_explore_finds_check_then_insert_race_and_locates_sql_in_view(import_string):
    async def scenario(world):
        db = world.database(SCHEMA)
        world.serve("store", import_string, env={"DB": db.path})
        await world.client("store").post("/orders", json={"key": "k"})
        await world.settle()
        assert len(db.query("SELECT * FROM orders_order")) == 1, "Expected exactly one order."

    run = retrylab.explore(scenario, faults=["duplicate"]).counterexample
    assert (run.message, len(run.plan)) == ("Expected exactly one order.", 1)
    sql_events = [event for event in run.trace if event.kind == "sql"]
    assert {Path(event.where.file).name for event in sql_events} == {"views.py"}


def test_view_exception_returns_500_and_records_source_location(import_string):
    async def scenario(world):
        world.serve("store", import_string, env={"DB": ":memory:"})
        return (await world.client("store").get("/error")).status_code

    run = retrylab.run(scenario)
    [exception_event] = [event for event in run.trace if event.kind == "exception"]
    assert run.value == 500
    assert "urls.py, line 11" in exception_event["message"]
