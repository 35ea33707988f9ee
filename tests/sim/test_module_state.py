"""Module-level state in a process that is given as a function never causes a false pass."""

import sys
from types import ModuleType

import pytest

import retrylab

PRELUDE = """
import asyncio, collections, dataclasses, functools, itertools, types, uuid
from fastapi import FastAPI

async def scenario(world):
    reset_state()
    await world.spawn("worker", main)
    assert len({effect["key"] for effect in world.effects()}) == 1, "The keys differ."

async def main(process):
    await process.effect("charge", key=get_key())

def reset_state():
    pass
"""


@pytest.fixture
def load_module(monkeypatch, tmp_path):
    def load_module(source):
        module = ModuleType("user_code")
        module.__file__ = str(tmp_path / "user_code.py")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(compile(PRELUDE + source, module.__file__, "exec"), vars(module))
        return module

    return load_module


STATEFUL_SOURCES = {
    "KEYS": "KEYS = {}\ndef get_key(): return KEYS.setdefault(7, uuid.uuid4())",
    "KEY": "KEY = None\ndef get_key():\n global KEY\n KEY = KEY or uuid.uuid4()\n return KEY",
    "seen": "seen = []\ndef get_key():\n seen.append(uuid.uuid4())\n return seen[0]",
    "NESTED": "NESTED = {'a': [{}]}\ndef get_key(): return NESTED['a'][0].setdefault(7, 1)",
    "get_key": "@functools.cache\ndef get_key(): return uuid.uuid4()",
    "get_key.__defaults__": "def get_key(keys={}): return keys.setdefault(7, uuid.uuid4())",
    "ids": "ids = itertools.count()\ndef get_key(): return next(ids) * 0",
    "data": "data = types.SimpleNamespace()\ndef get_key(): return vars(data).setdefault('a', 1)",
    "Keys.known": "class Keys:\n known = {}\ndef get_key(): return Keys.known.setdefault(7, 1)",
    "database": """
import sqlite3
database = sqlite3.connect(":memory:", isolation_level=None)
database.execute("CREATE TABLE keys (key)")
def reset_state(): database.execute("DELETE FROM keys")
def get_key():
    database.execute("INSERT INTO keys VALUES (?)", [uuid.uuid4().hex])
    return database.execute("SELECT key FROM keys").fetchone()
""",
    "is_sent": "import threading\nis_sent = threading.Event()\ndef get_key(): is_sent.set()",
    "jobs": "import queue\njobs = queue.SimpleQueue()\ndef get_key(): jobs.put(jobs.qsize())",
    "flags": "import array\nflags = array.array('b', [0])\ndef get_key(): flags[0] = flags[0] + 1",
    "totals": "import numpy\ntotals = numpy.zeros(1)\ndef get_key(): totals[0] = totals.sum() + 1",
    "store": """
class Store:
    def __init__(self): self.keys = {}
    def add(self): return self.keys.setdefault(7, uuid.uuid4())
store = Store()
def get_key(): return store.add()
""",
    "PASSED": """
PASSED = {}
def create_main(keys):
    async def main(process):
        await process.effect("charge", key=keys.setdefault(7, uuid.uuid4()))
    return main
async def scenario(world):
    await world.spawn("worker", create_main(PASSED))
""",
}


@pytest.mark.parametrize("name", STATEFUL_SOURCES)
def test_state_gives_no_verdict_and_names_the_variable(load_module, name):
    result = retrylab.explore(load_module(STATEFUL_SOURCES[name]).scenario)
    assert result.status == "no verdict"
    assert f"module-level variable `{name}`" in result.message


def test_nondeterminism_verdict_names_variable_with_undetectable_changes(load_module):
    module = load_module("""
ORDERS, PRICES = iter([1]), [5]
async def main(process):
    await process.step("charge" if next(ORDERS, None) else "skip")
    await process.effect("charge", key=PRICES[0])
""")
    result = retrylab.explore(module.scenario)
    assert result.status == "no verdict"
    assert result.message.endswith("may hold such state: `ORDERS`.")


def test_state_that_the_scenario_resets_still_cannot_survive_a_crash(load_module):
    module = load_module(STATEFUL_SOURCES["KEYS"] + "\ndef reset_state(): KEYS.clear()")
    result = retrylab.explore(module.scenario)
    assert "`KEYS`, which it changed before it restarted" in result.message


def test_state_from_a_previous_run_is_detected_until_it_is_cleared(load_module):
    module = load_module(STATEFUL_SOURCES["KEYS"])
    assert retrylab.run(module.scenario).ok
    assert "`KEYS`, which worker changed in an earlier" in retrylab.explore(module.scenario).message
    assert list(module.KEYS) == [7]
    module.KEYS.clear()
    assert retrylab.run(module.scenario).ok


@pytest.mark.parametrize(
    ("expression", "name"), [("SEEN", "SEEN"), ("app.state.seen", "app.state")]
)
def test_instances_cannot_share_state_through_an_app(load_module, expression, name):
    module = load_module(f"""
app, SEEN = FastAPI(), set()
app.state.seen = set()

@app.post("/")
async def handle_request():
    is_new = 7 not in {expression}
    {expression}.add(7)
    return is_new

async def scenario(world):
    world.serve("shop", lambda process: app, instances=2)
    await world.client("shop").post("/")
    await world.client("shop").post("/")
""")
    run = retrylab.run(module.scenario)
    assert run.status == "no verdict"
    assert f"`{name}`, which shop-1 changed" in run.message


HARMLESS_SOURCES = {
    "report list": "LOG = []\ndef get_key(): LOG.append(1)\ndef reset_state(): len(LOG)",
    "counter": "count = 0\ndef get_key():\n global count\n count += 1",
    "counter dict": "counts = collections.Counter()\ndef get_key(): counts['a'] += 1",
    "constant": "ORDER = {'items': [1]}\ndef get_key(): return ORDER['items'][0]",
    "scenario setting": """
CONFIG = {"run": 0}
def reset_state(): CONFIG["run"] += 1
def get_key(): return CONFIG["run"]
""",
    "recorder": """
class Recorder:
    def __init__(self): self.key, self.events = 1, []
    def get_key(self):
        self.events.append("get")
        return self.key
get_key = Recorder().get_key
recorder = get_key.__self__
""",
    "reset at start": """
KEYS = {}
async def main(process):
    KEYS.clear()
    await process.effect("charge", key=KEYS.setdefault(7, 1))
""",
    "client": """
redis = None
def connect_client(process):
    global redis
    redis = process.redis
async def main(process):
    connect_client(process)
    await process.effect("charge", key=await redis.get("key"))
""",
}


@pytest.mark.parametrize("name", HARMLESS_SOURCES)
def test_variable_that_carries_no_data_between_processes_is_allowed(load_module, name):
    result = retrylab.explore(load_module(HARMLESS_SOURCES[name]).scenario)
    assert result.status == "held", result.message


def test_scenario_can_replace_an_array_that_a_process_reads(load_module):
    module = load_module("""
import numpy
PRICES = numpy.array([1, 2])

async def main(process):
    await asyncio.sleep(2)
    return int(PRICES[0])

async def scenario(world):
    global PRICES
    job = world.spawn("worker", main)
    await asyncio.sleep(1)
    PRICES = numpy.array([3, 4])
    return await job
""")
    assert retrylab.run(module.scenario).value == 3
