"""A search repeats exactly, and its randomness, memory and output capture do not harm the host."""

import gc
import io
import itertools
import os
import random
import subprocess
import sys
import tempfile
import threading
from random import getrandbits
from random import random as draw_float

import numpy as np
import pytest

import retrylab
from retrylab.core.faults.injector import Site
from retrylab.search import breadth_first


def test_host_thread_and_run_use_separate_generators():
    draw_requested, draw_finished = threading.Event(), threading.Event()
    host_values = []

    def draw_values():
        return [draw_float(), getrandbits(32), random.uniform(0, 1)]

    def draw_on_host():
        draw_requested.wait()
        host_values.extend(draw_values())
        draw_finished.set()

    async def scenario(world):
        draw_requested.set()
        draw_finished.wait()
        return draw_values()

    random.seed()
    state = random.getstate()
    expected_host_values = draw_values()
    random.setstate(state)
    threading.Thread(target=draw_on_host).start()
    generator = random.Random(0)
    expected = [generator.random(), generator.getrandbits(32), generator.uniform(0, 1)]
    assert retrylab.run(scenario).value == expected
    assert host_values == expected_host_values


def test_generator_that_outlives_its_run_is_reseeded_unless_its_seed_was_explicit():
    async def scenario(world):
        return random.Random(), random.Random(5)

    first, second = retrylab.run(scenario).value, retrylab.run(scenario).value
    assert first[0].random() != second[0].random()
    assert first[1].random() == second[1].random()


def test_numpy_generator_that_outlives_its_run_is_reseeded_unless_its_seed_was_explicit():
    async def scenario(world):
        generator = np.random.default_rng()
        return generator, np.random.default_rng(seed=5), generator.random()

    first, second = retrylab.run(scenario).value, retrylab.run(scenario).value
    assert first[0].random() != second[0].random()
    assert first[1].random() == second[1].random()
    assert first[2] == second[2]


def test_numpy_and_tempfile_repeat_in_runs_and_keep_their_host_state():
    async def scenario(world):
        with tempfile.TemporaryDirectory() as directory:
            return directory, np.random.rand()

    np.random.seed(1)
    assert retrylab.run(scenario).value == retrylab.run(scenario).value
    assert np.random.rand() == np.random.RandomState(1).rand()


def test_results_do_not_depend_on_hash_seed_and_later_values_are_unseeded():
    program = """
import tempfile, retrylab

async def scenario(world):
    import numpy.random
    tempfile.TemporaryDirectory().cleanup()
    await world.redis.sadd("s", *"dbfeac")
    script = "return redis.call('SUNION', KEYS[1])"
    return await world.redis.eval(script, 1, "s") + list(await world.redis.smembers("s"))

print("".join(retrylab.run(scenario).value))
import numpy.random
print(numpy.random.rand(), tempfile.mktemp())
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}, text=True
        ).split()
        for seed in "12"
    )
    assert first[0] == second[0] == "abcdefabcdef"
    assert first[1] != second[1]
    assert first[2] != second[2]


def create_mailing_scenario(mail_count):
    async def send_mails(process):
        await process.redis.set("lease", 1, ex=30)
        for _ in range(mail_count):
            await process.effect("mail")

    async def scenario(world):
        await world.spawn("worker", send_mails)
        assert len(world.effects()) < 2 * mail_count or world.now < 30

    return scenario


def test_search_does_not_retain_the_sites_of_long_runs():
    run_numbers = itertools.count(1)

    def count_sites():
        gc.collect()
        return sum(type(value) is Site for value in gc.get_objects())

    async def scenario(world):
        await create_mailing_scenario(100)(world)
        if next(run_numbers) == 40:
            site_counts.append(count_sites())

    site_counts = [count_sites()]
    retrylab.explore(scenario, max_schedules=40)
    assert site_counts[1] - site_counts[0] < 1000


def test_rerunning_parents_does_not_change_the_search(monkeypatch):
    def describe_search():
        result = retrylab.explore(create_mailing_scenario(2), stall="auto", keep_going=True)
        return result.schedules, result.message, [run.plan for run in result.counterexamples]

    expected = describe_search()
    monkeypatch.setattr(breadth_first, "_MAX_RETAINED_SITES", 0)
    assert describe_search() == expected
    assert expected[2]


@pytest.mark.parametrize(("command", "status"), [("continue", "held"), ("quit", "no verdict")])
def test_breakpoint_prompt_reaches_the_console(command, status):
    program = """
import retrylab

async def scenario(world):
    answer = 6 * 7
    breakpoint()
    return answer

print(retrylab.run(scenario, echo=False).status)
"""
    output = subprocess.check_output(
        [sys.executable, "-c", program], input=f"p answer\n{command}\n", text=True
    )
    assert "(Pdb) 42\n(Pdb) " in output
    assert output.endswith(f"{status}\n")


def test_input_prompt_reaches_the_console(monkeypatch, capsys):
    async def scenario(world):
        return input("Name: ")

    monkeypatch.setattr(sys, "stdin", io.StringIO("Ada\n"))
    assert retrylab.run(scenario, echo=False).value == "Ada"
    assert capsys.readouterr().out == "Name: "
