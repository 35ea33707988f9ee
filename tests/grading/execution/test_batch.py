import multiprocessing
import os
import signal
import sys
import time
import zipfile
from dataclasses import replace

import psutil
import pytest

from retrylab.course import catalog
from retrylab.grading.execution.batch import Batch, select_default_entries
from retrylab.grading.execution.supervisor import GradingWorker, Limits
from retrylab.grading.execution.worker import GradingTask
from retrylab.grading.exercises.catalog import select_entries
from retrylab.grading.submissions.notebook import Document
from retrylab.grading.submissions.submission_files import collect_files

CORRECT_ANSWER = "def double(n):\n    return 2 * n"
WRONG_ANSWER = "def double(n):\n    return n"
STARTER = "def double(n):\n    raise NotImplementedError"


@pytest.fixture
def grade_paths(shop_entries):
    def grade_paths(*paths, entries=None, **limits):
        entries = entries or list(shop_entries.values())
        batch = Batch(
            [(collect_files(path), entries) for path in paths], Limits(**limits), catalog=entries
        )
        batch.grade_submissions()
        assert multiprocessing.active_children() == []
        return batch.get_results().submissions

    return grade_paths


def get_statuses(submission):
    return [verdict.status for verdict in submission.exercises]


@pytest.mark.parametrize(
    ("body", "expected_hint"),
    [("return 9**9**9**9", "an endless loop"), ("import time; time.sleep(600)", "a sleep")],
)
def test_timeout_hint_matches_exceeded_limit(body, expected_hint, grade_paths, save_notebook):
    (submission,) = grade_paths(save_notebook("a.ipynb", f"def double(n):\n    {body}"), seconds=1)
    assert f"Look for {expected_hint}" in submission.exercises[1].message


@pytest.mark.parametrize(
    ("filename", "expected_status"), [("__init__.py", "not_attempted"), ("b.ipynb", "error")]
)
def test_empty_file_is_unreadable_unless_it_is_python_module(
    filename, expected_status, grade_paths, save_notebook
):
    directory = save_notebook("ada/a.ipynb", CORRECT_ANSWER).parent
    (directory / filename).touch()
    (submission,) = grade_paths(directory)
    assert get_statuses(submission) == [expected_status, "passed", expected_status]


@pytest.mark.parametrize(
    ("body", "limits", "status", "message"),
    [
        ("import os; os._exit(0)", {}, "error", "os._exit() at a.ipynb, cell 2, line 2"),
        ("import os; os.kill(os.getpid(), 9)", {}, "error", "ended its process"),
        ("raise KeyboardInterrupt", {}, "error", "KeyboardInterrupt"),
        ("import time; time.sleep(600)", {"seconds": 2}, "timeout", "after 2 s of waiting"),
        ("return 9**9**9**9", {"seconds": 2}, "timeout", "after 2 s of CPU time"),
        ("x = [b'x' * 10**7 for _ in range(150)]; sum(range(10**10))", {}, "error", "memory"),
        ("print('passed' * 10**7); import os; os.write(1, b'passed')", {}, "failed", "Twice 21"),
    ],
)
def test_batch_isolates_crash_or_timeout_to_one_exercise(
    body, limits, status, message, grade_paths, save_notebook, correct_source, capfd
):
    path = save_notebook("a.ipynb", correct_source, f"def double(n):\n    {body}")
    (submission,) = grade_paths(path, megabytes=300, **limits)
    assert get_statuses(submission) == ["passed", status, "passed"]
    verdict = submission.exercises[1]
    assert message in verdict.message and verdict.where == "a.ipynb, cell 2"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("cell", "expected_warning"),
    [
        ("while N:\n    N.append(N.pop())", "of CPU time"),
        ("print(N, 9**9**9**9)", "of CPU time"),
        ("import threading\nthreading.Event().wait(N[0] * 600)", "of waiting"),
        ("import signal\nsignal.raise_signal(N[0] + 13)", "ended its process"),
        ("import os\nos.kill(os.getpid(), N[0] + 7)", "would signal a process"),
        ("import subprocess\nsubprocess.run(['sleep', f'{N[0]}00'])", "would start a program"),
        ("import socket\nsocket.create_server(('127.0.0.1', N[0] - 2))", "would use the network"),
        ("print(N, [b'x' * 10**7 for _ in range(150)], sum(range(10**10)))", ""),
    ],
)
def test_batch_skips_optional_statement_that_hangs_or_has_external_effect(
    cell, expected_warning, grade_paths, save_notebook, shop_entries
):
    path = save_notebook("a.ipynb", "N = [2]", cell, "def double(n):\n    return N[0] * n")
    (submission,) = grade_paths(path, entries=[shop_entries["double"]], seconds=3, megabytes=300)
    (verdict,) = submission.exercises
    (warning,) = verdict.warnings
    assert verdict.passed and expected_warning in warning and "a.ipynb, cell 2" in warning


@pytest.mark.skipif(sys.platform != "linux", reason="pins processes to a core")
def test_time_limit_excludes_cpu_contention(grade_paths, save_notebook, shop_entries):
    """Grade an answer that needs 0.3 s of CPU time while it receives a tenth of a core."""
    source = """import os, time
def double(n):
    os.sched_setaffinity(0, {CORE})
    os.nice(10)
    began = time.thread_time()
    while time.thread_time() < began + 0.3:
        pass
    return 2 * n"""
    core = min(psutil.Process().cpu_affinity())
    with psutil.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            busy_process.cpu_affinity([core])
            path = save_notebook("a.ipynb", f"CORE = {core}", source)
            assert grade_paths(path, entries=[shop_entries["double"]], seconds=1)[0].score == 1
        finally:
            busy_process.kill()


def test_batch_loads_sibling_modules_and_data_from_zip(grade_paths, save_notebook, tmp_path):
    cells = ["from mine import times", "def double(n):\n    return times(n)"]
    with zipfile.ZipFile(tmp_path / "ada.zip", "w") as archive:
        archive.write(save_notebook("a.ipynb", *cells), "work/a.ipynb")
        archive.writestr("work/mine.py", "times = lambda n: n * int(open('../n.txt').read())")
        archive.writestr("n.txt", "2")
    assert grade_paths(tmp_path / "ada.zip")[0].exercises[1].passed


@pytest.mark.parametrize(
    "import_cell", ["from mine import double", "%run mine.py", "from mine import *"]
)
def test_batch_grades_imported_answer_through_its_notebook(
    import_cell, grade_paths, save_notebook, tmp_path
):
    cells = [f"%%writefile mine.py\n{CORRECT_ANSWER}", import_cell, "retrylab.check('double')"]
    path = save_notebook("ada/a.ipynb", *cells)
    path.with_name("mine.py").write_text(WRONG_ANSWER)
    assert [s.exercises[1].status for s in grade_paths(path, path.parent)] == ["passed"] * 2


def test_batch_reports_hints_for_renamed_answer_and_unquoted_option(grade_paths, save_notebook):
    path = save_notebook("a.ipynb", "def twice(number):\n    return 2 * number", "q_shop = (b, 2)")
    _, double, question = grade_paths(path)[0].exercises
    assert "If `twice` in a.ipynb, cell 1 is your answer, rename it" in double.message
    assert 'b has no quotes, so Python takes it for a variable. Write "b"' in question.message


def test_batch_isolates_unreadable_file_to_one_submission(
    grade_paths, save_notebook, correct_source, tmp_path
):
    (tmp_path / "cut.ipynb").write_text('{"cells": [')
    unreadable, readable = grade_paths(
        tmp_path / "cut.ipynb", save_notebook("good.ipynb", correct_source)
    )
    assert (
        get_statuses(unreadable) == ["error"] * 3 and "truncated" in unreadable.exercises[0].message
    )
    assert (readable.score, readable.max_score) == (4, 4)


def test_batch_isolates_corrupt_notebook_to_its_lesson(
    grade_paths, shop_entries, save_notebook, tmp_path
):
    save_notebook("ada/01_double.ipynb", CORRECT_ANSWER)
    (tmp_path / "ada/02_order.ipynb").touch()
    entries = [
        replace(e, notebook=f"0{n}_{e.name}") for n, e in enumerate(shop_entries.values(), 2)
    ]
    (submission,) = grade_paths(tmp_path / "ada", entries=entries)
    assert get_statuses(submission) == ["error", "passed", "not_attempted"]


def test_batch_grades_zip_like_directory(grade_paths, save_notebook, correct_source, tmp_path):
    with zipfile.ZipFile(tmp_path / "ada.zip", "w") as archive:
        archive.write(save_notebook("a.ipynb", correct_source), "work/exercises/a.ipynb")
        archive.write(save_notebook("b.ipynb", WRONG_ANSWER), "work/notebooks/b.ipynb")
        archive.writestr("__MACOSX/work/._a.ipynb", "\0")
    (tmp_path / "cut.zip").write_bytes((tmp_path / "ada.zip").read_bytes()[:100])
    intact, truncated = grade_paths(tmp_path / "ada.zip", tmp_path / "cut.zip")
    assert (intact.score, intact.warnings, intact.exercises[1].warnings) == (4, (), ())
    assert get_statuses(truncated) == ["error"] * 3


def test_batch_isolates_submissions_and_leaves_files_unchanged(
    grade_paths, save_notebook, tmp_path
):
    mutating_source = (
        "import builtins\ndef double(n):\n    builtins.abs = None\n"
        "    open('output', 'w').close()\n    return 42"
    )
    observing_source = "import os\ndef double(n):\n    return abs(-42) + len(os.listdir())"
    paths = [save_notebook("a.ipynb", mutating_source), save_notebook("b.ipynb", observing_source)]
    before = [path.read_bytes() for path in paths]
    assert [submission.score for submission in grade_paths(*paths, jobs=1)] == [1, 1]
    assert [path.read_bytes() for path in sorted(tmp_path.iterdir())] == before


@pytest.mark.parametrize("orphaned", [False, True])
def test_batch_kills_processes_started_by_answer(orphaned, grade_paths, save_notebook, tmp_path):
    start = (
        "import subprocess, sys; "
        "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)']); "
        f"open({str(tmp_path / 'pid')!r}, 'w').write(str(child.pid))"
    )
    if orphaned:
        start = f"import subprocess; subprocess.run([{sys.executable!r}, '-c', {start!r}])"
    (submission,) = grade_paths(
        save_notebook("a.ipynb", f"def double(n):\n    {start}\n    return 42")
    )
    assert submission.score == 1
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_verdicts_are_independent_of_job_count_and_start_method(
    grade_paths, save_notebook, correct_source
):
    path = save_notebook("a.ipynb", correct_source.replace(", headers=headers", ""))
    single_job_result = grade_paths(path, jobs=1)
    assert get_statuses(single_job_result[0]) == ["failed", "passed", "passed"]
    assert grade_paths(path, jobs=5) == single_job_result == grade_paths(path, start_method="spawn")


@pytest.mark.parametrize(
    ("graded", "other", "source", "expects_warning"),
    [
        ("work.ipynb", "Copy of work.ipynb", WRONG_ANSWER, True),
        ("work.ipynb", "work-Copy1.ipynb", WRONG_ANSWER, True),
        ("Copy of work.ipynb", "work.ipynb", STARTER, False),
        ("work-10.ipynb", "work-9.ipynb", WRONG_ANSWER, True),
        ("work-1.ipynb", "work.ipynb", WRONG_ANSWER, True),
        ("work.ipynb", "zz_test.ipynb", "from work import double", False),
    ],
)
def test_batch_grades_highest_ranked_of_two_files(
    graded, other, source, expects_warning, grade_paths, save_notebook
):
    save_notebook(f"ada/{other}", source)
    verdict = grade_paths(save_notebook(f"ada/{graded}", CORRECT_ANSWER).parent)[0].exercises[1]
    assert verdict.passed and verdict.where == f"{graded}, cell 1"
    assert any(other in warning for warning in verdict.warnings) == expects_warning


def test_batch_ignores_definitions_in_lesson_notebook(grade_paths, save_notebook):
    lesson = save_notebook(
        "ada/lesson.ipynb", CORRECT_ANSWER, markdown="Now the [exercises](../exercises/a.ipynb)."
    )
    assert grade_paths(lesson.parent)[0].score == 0


def test_select_default_entries_uses_named_core_and_attempted_lessons(shop_entries, save_notebook):
    entries = [
        shop_entries["order"],
        shop_entries["double"],
        replace(shop_entries["q_shop"], is_core=False),
    ]

    def select_names(*paths):
        return [
            entry.name
            for entry in select_default_entries([collect_files(path) for path in paths], entries)
        ]

    assert select_names(save_notebook("a.ipynb", STARTER)) == ["order", "double"]
    assert select_names(save_notebook("b.ipynb", "retrylab.check('q_shop')")) == ["q_shop"]
    blank, attempted = (
        save_notebook("ada/a.ipynb", "q_shop = ..."),
        save_notebook("grace/a.ipynb", "q_shop = 'a1'"),
    )
    assert select_names(blank.parent) == ["order", "double"]
    assert select_names(blank.parent, attempted.parent) == ["order", "double", "q_shop"]


def test_interrupted_batch_keeps_completed_verdicts(shop_entries, save_notebook, correct_source):
    entries = list(shop_entries.values())
    work = [(collect_files(save_notebook(f"{n}.ipynb", correct_source)), entries) for n in "abc"]
    batch = Batch(work, Limits(jobs=1))

    def raise_interrupt():
        if batch.graded_count == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        batch.grade_submissions(raise_interrupt)
    results = batch.get_results()
    assert [get_statuses(s) for s in results.submissions] == [
        ["passed"] * 3,
        ["passed", *["error"] * 2],
    ]
    assert results.interrupted and results.unfinished == (str(work[2][0].path),)
    assert multiprocessing.active_children() == []


@pytest.mark.skipif(Limits.start_method != "fork", reason="Requires fork hooks.")
def test_batch_raises_keyboard_interrupt_received_during_fork(
    grade_paths, save_notebook, correct_source, default_sigint_handler
):
    pending = [signal.SIGINT]
    os.register_at_fork(after_in_parent=lambda: pending and signal.raise_signal(pending.pop()))
    with pytest.raises(KeyboardInterrupt):
        grade_paths(save_notebook("a.ipynb", correct_source))
    assert multiprocessing.active_children() == []


def test_verdict_with_library_state_is_independent_of_job_count(grade_paths, save_notebook):
    source = """import asyncio, uuid, httpx
async def charge_once(client, customer, cents):
    headers, body = {"Idempotency-Key": str(uuid.uuid4())}, {"customer": customer, "cents": cents}
    for _ in range(15):
        try:
            response = await client.post("/charges", json=body, headers=headers)
            if response.status_code != 409 and response.status_code < 500:
                return response.raise_for_status().json()["id"]
        except httpx.TransportError:
            httpx.failure_count = getattr(httpx, "failure_count", 0) + 1
            if httpx.failure_count > 160:
                raise
        await asyncio.sleep(4)
    raise TimeoutError"""
    path, entries = save_notebook("a.ipynb", source), select_entries(catalog(), (), ["charge_once"])
    expected = grade_paths(path, entries=entries, jobs=1)
    assert get_statuses(expected[0]) == ["error"]
    assert grade_paths(path, entries=entries, jobs=2) == expected


def test_memory_limit_excludes_inherited_memory(grade_paths, save_notebook, shop_entries):
    path = save_notebook(
        "a.ipynb", "import time\ndef double(n):\n    time.sleep(0.2)\n    return 2 * n"
    )
    supervisor_data = b"x" * 150 * 10**6
    (submission,) = grade_paths(path, entries=[shop_entries["double"]], megabytes=128)
    del supervisor_data
    assert get_statuses(submission) == ["passed"]


def test_worker_does_not_inherit_imports_of_previous_worker(
    grade_paths, save_notebook, shop_entries, tmp_path, monkeypatch
):
    module = "retrylab.sim.postgres.tokens"
    monkeypatch.delitem(sys.modules, module, raising=False)
    importer = save_notebook("a.ipynb", f"def double(n):\n    import {module}\n    return 2 * n")
    observer = save_notebook(
        "b.ipynb", f"import sys\ndouble = lambda n: {module!r} in sys.modules or 2 * n"
    )
    submissions = grade_paths(importer, observer, entries=[shop_entries["double"]], jobs=1)
    assert [submission.score for submission in submissions] == [1, 1]


def test_worker_reports_timeout_when_result_is_polled_after_cpu_limit(shop_entries, tmp_path):
    marker = tmp_path / "finished"
    source = f"""import time
def double(n):
    while time.process_time() < 1.5:
        pass
    open({str(marker)!r}, "w").close()
    return 2 * n"""
    worker = GradingWorker(
        GradingTask(shop_entries["double"], Document.from_sources(source), ""), Limits(seconds=0.5)
    )
    try:
        assert worker.pipe.poll(60) and worker.poll_result() is None
        for _ in range(600):
            time.sleep(0.1)
            if marker.exists():
                break
        time.sleep(0.3)
        assert worker.wait_for_result().verdict.status == "timeout"
    finally:
        worker.close()
