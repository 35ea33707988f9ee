"""File changes are steps, and every schedule starts from the files as they were."""

import asyncio
import logging
import os
import shutil
import signal
import tempfile
import threading
from pathlib import Path

import pytest

import retrylab
from retrylab import live
from retrylab.core.files import journal

WORKER_SOURCE = """
import os, pathlib, threading, uuid

async def rewrite_in_place(process):
    path = pathlib.Path("jobs.txt")
    path.write_text(path.read_text().removesuffix(" digest") + " digest")

async def write_and_rename(process):
    path, temporary_path = pathlib.Path("jobs.txt"), pathlib.Path(f"jobs.{os.getpid()}.tmp")
    temporary_path.write_text(path.read_text().removesuffix(" digest") + " digest")
    temporary_path.replace(path)

async def record_after_effect(process):
    with open("sent.txt", "a+") as file:
        file.seek(0)
        if not file.read():
            file.write("sent")
            await process.effect("mail")

def write_from_threads():
    with open("lines.txt", "a") as file:
        threads = [
            threading.Thread(target=print, args=[index], kwargs={"file": file, "flush": True})
            for index in range(3)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    directory = tmp_path / "data"
    (directory / "tree/inner").mkdir(parents=True)
    (directory / "tree/inner/leaf.txt").write_text("leaf")
    (directory / "jobs.txt").write_text("backup")
    monkeypatch.chdir(directory)
    (tmp_path / "file_worker.py").write_text(WORKER_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    return directory


@pytest.fixture(params=["function", "import string"])
def get_main(request):
    def get_main(name):
        if request.param == "import string":
            return f"file_worker:{name}"
        namespace = {}
        exec(compile(WORKER_SOURCE, "file_worker.py", "exec"), namespace)
        return namespace[name]

    return get_main


def describe_tree():
    return {
        str(path): (path.lstat().st_mode, path.is_file() and (path.read_bytes(), path.stat()[8]))
        for path in Path().rglob("*")
    }


def create_scenario(main):
    async def scenario(world):
        await world.spawn("worker", main)

    return scenario


def list_file_steps(run):
    return [step.what for step in run.steps if step.what.startswith("file ")]


def test_live_run_replays_crash_at_file_step_and_restores_file():
    async def scenario(world):
        await world.spawn("worker", "file_worker:rewrite_in_place")
        return Path("jobs.txt").read_text()

    tree = describe_tree()
    run = live.run(scenario, "crash at worker file write jobs.txt #1")
    assert run.value == " digest"
    assert describe_tree() == tree


@pytest.mark.parametrize(
    ("name", "expected_plan"),
    [("rewrite_in_place", "crash at worker file write jobs.txt #1"), ("write_and_rename", None)],
)
def test_crash_truncates_a_file_unless_it_is_renamed(get_main, name, expected_plan):
    async def scenario(world):
        await world.spawn("worker", get_main(name))
        assert Path("jobs.txt").read_text() == "backup digest"

    expected_tree = describe_tree()
    result = retrylab.explore(scenario, 1)
    assert result.status == ("broke" if expected_plan else "held"), result.message
    if expected_plan:
        assert str(result.counterexample.plan) == expected_plan
        assert retrylab.run(scenario, expected_plan).status == "broke"
    assert describe_tree() == expected_tree


def test_crash_loses_buffered_data_and_no_schedule_sees_a_previous_file(get_main):
    async def scenario(world):
        await world.spawn("worker", get_main("record_after_effect"))
        assert len(world.effects("mail")) == 1

    result = retrylab.explore(scenario, 1)
    assert str(result.counterexample.plan) == "crash at worker file write sent.txt #1"
    assert not Path("sent.txt").exists()


def test_threads_of_a_child_share_a_file_object():
    async def scenario(world):
        await world.spawn("worker", "file_worker:write_from_threads")
        assert set(Path("lines.txt").read_text().split()) == {"0", "1", "2"}

    assert retrylab.explore(scenario, 1).status == "held"


def test_parallel_search_that_shares_a_file_matches_the_serial_search():
    async def append_line(process):
        with open("jobs.txt", "a") as file:
            file.write("!")

    async def scenario(world):
        job = world.spawn("worker", append_line)
        assert Path("jobs.txt").read_text() == "backup"
        await job

    assert retrylab.explore(scenario, jobs=2).message == retrylab.explore(scenario).message
    assert Path("jobs.txt").read_text() == "backup"


def replace_directory_with_link():
    shutil.rmtree("tree")
    os.symlink("../outside", "tree")


def replace_file_with_directory():
    os.remove("jobs.txt")
    os.makedirs("jobs.txt/inner")
    Path("jobs.txt/inner/new.txt").touch()


def write_through_links():
    os.link("jobs.txt", "hard.txt")
    os.symlink("tree/inner/leaf.txt", "soft.txt")
    Path("hard.txt").write_text("changed")
    Path("soft.txt").write_text("changed")


def change_renamed_directory():
    os.rename("tree", "moved")
    Path("moved/inner/leaf.txt").write_text("changed")
    os.chmod("moved/inner", 0o500)


def write_through_descriptor():
    descriptor = os.open("jobs.txt", os.O_RDWR)
    os.write(descriptor, b"changed")
    os.close(descriptor)


@pytest.mark.parametrize(
    "change_files",
    [
        replace_directory_with_link,
        replace_file_with_directory,
        write_through_links,
        change_renamed_directory,
        write_through_descriptor,
        lambda: shutil.copytree("tree", "copy"),
        lambda: shutil.copy2("tree/inner/leaf.txt", "jobs.txt"),
        lambda: os.truncate("jobs.txt", 1),
        lambda: os.chmod("jobs.txt", 0o400),
        lambda: tempfile.mkstemp(dir=tempfile.mkdtemp(dir=".")),
    ],
)
def test_every_change_is_undone(change_files):
    async def scenario(world):
        await world.spawn("worker", lambda process: asyncio.to_thread(change_files))
        assert describe_tree() != expected_tree

    outside_file = Path("../outside/inner/leaf.txt")
    outside_file.parent.mkdir(parents=True)
    outside_file.write_text("outside")
    expected_tree = describe_tree()
    run = retrylab.run(scenario)
    assert run.ok, run.message
    assert describe_tree() == expected_tree
    assert outside_file.read_text() == "outside"


def test_changes_of_other_threads_are_retained():
    change_requested, change_finished = threading.Event(), threading.Event()

    def change_on_host():
        change_requested.wait()
        for name in ("created/host.txt", "jobs.txt", "tree/inner/leaf.txt"):
            Path(name).write_text("host")
        change_finished.set()

    async def scenario(world):
        os.mkdir("created")
        open("jobs.txt", "a").close()
        with pytest.raises(OSError, match="leaf.txt"):
            os.rename("tree/inner/leaf.txt", "tree")
        change_requested.set()
        change_finished.wait()

    threading.Thread(target=change_on_host).start()
    assert retrylab.run(scenario).ok
    assert {path.read_text() for path in Path().rglob("*.txt")} == {"host"}
    assert Path("created/host.txt").exists()


def test_files_are_restored_after_an_interrupt_even_if_restoring_is_interrupted(monkeypatch):
    restore_file = journal._restore_file

    def interrupt_once(*args):
        monkeypatch.setattr(journal, "_restore_file", restore_file)
        raise KeyboardInterrupt

    async def main(process):
        os.rename("jobs.txt", "moved.txt")
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(journal, "_restore_file", interrupt_once)
    expected_tree = describe_tree()
    with pytest.raises(KeyboardInterrupt):
        retrylab.explore(create_scenario(main))
    assert describe_tree() == expected_tree


def test_file_that_stays_open_cannot_change_the_restored_file():
    async def scenario(world):
        file = open("jobs.txt", "w")  # noqa: SIM115
        file.write("buffered")
        return file

    retrylab.run(scenario).value.close()
    assert Path("jobs.txt").read_text() == "backup"


def test_file_too_large_to_restore_is_not_changed(monkeypatch):
    async def main(process):
        os.remove("jobs.txt")

    monkeypatch.setattr(journal, "MAX_SAVED_BYTES", 1)
    run = retrylab.run(create_scenario(main))
    assert run.status == "no verdict"
    assert "jobs.txt, which could not be restored" in run.message
    assert Path("jobs.txt").read_text() == "backup"


def test_logs_are_retained_and_neither_logs_nor_large_files_flood_the_trace():
    async def main(process):
        handler = logging.FileHandler("worker.log")
        handler.emit(logging.makeLogRecord({"msg": "started"}))
        handler.close()
        with open("large.txt", "w") as file:
            file.writelines(["line\n"] * 50_000)

    run = retrylab.run(create_scenario(main))
    assert list_file_steps(run) == ["file open large.txt", *["file write large.txt"] * 2]
    assert Path("worker.log").read_text() == "started\n"


@pytest.mark.parametrize("paths", [("tree", "{cache}/tree"), ("{cache}/model", "model")])
def test_directory_that_a_library_moves_to_or_from_its_cache_is_restored(tmp_path, paths):
    library = {"__name__": "library"}
    source = "import os\ndef move_path(source, destination): os.rename(source, destination)"
    exec(compile(source, str(tmp_path / "site-packages/library.py"), "exec"), library)
    (tmp_path / ".cache/model").mkdir(parents=True)
    (tmp_path / ".cache/model/weights").touch()

    async def main(process):
        library["move_path"](*(path.format(cache=tmp_path / ".cache") for path in paths))

    expected_tree = describe_tree()
    assert retrylab.run(create_scenario(main)).ok
    assert describe_tree() == expected_tree
