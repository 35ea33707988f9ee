"""Smoke test of the headless build. `.ci/versions` runs it with no other packages installed."""

import importlib
import importlib.util
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

import retrylab

TEST_MODULE_SOURCE = """
import retrylab
from retrylab import live

async def charge_card(process):
    await process.redis.eval("return redis.call('INCR', 'n')", 0)
    await process.effect("charge")

async def scenario(world):
    await world.spawn("agent", charge_card)
    assert len(world.effects("charge")) == 1

def test_live_run_holds_without_faults():
    assert live.run(scenario)

def test_counterexample_renders_as_html():
    assert "crash" in retrylab.explore(scenario).counterexample._repr_html_()

def test_agent_charges_once_under_faults():
    assert retrylab.explore(scenario).ok
"""


def main():
    assert Path(retrylab.__file__).is_relative_to(sys.prefix)
    for name in ("IPython", "ipywidgets", "jupyter_core", "matplotlib"):
        assert not importlib.util.find_spec(name), f"The headless build must not install {name}."
    for name in ("retry", "idempotency", "tools", "agents"):
        package = importlib.import_module(f"retrylab.{name}")
        search_path = getattr(package, "__path__", [])
        for module in pkgutil.walk_packages(search_path, f"{package.__name__}."):
            importlib.import_module(module.name)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "test_pay.py").write_text(TEST_MODULE_SOURCE)
        command = [sys.executable, "-m", "pytest"]
        report = subprocess.run(command, cwd=directory, capture_output=True, text=True).stdout
    for expected_text in ("1 failed, 2 passed", "- retrylab -", "crash at agent return #1"):
        assert expected_text in report, report


if __name__ == "__main__":
    main()
