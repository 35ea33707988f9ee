"""Tests that an oversized or deeply nested submission does not affect other submissions."""

import hashlib
import os
import tracemalloc
import zipfile
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import pytest

from retrylab.grading.execution.batch import Batch, select_default_entries
from retrylab.grading.execution.reader import ReaderProcess
from retrylab.grading.execution.supervisor import Limits
from retrylab.grading.submissions import archives, notebook
from retrylab.grading.submissions.notebook import UnreadableFileError, read_document
from retrylab.grading.submissions.submission_files import collect_files, is_checks_file

ANSWER = "def double(n):\n    return 2 * n\n"


@contextmanager
def assert_peak_memory_below(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("filename", "make_content", "cause"),
    [
        ("a.ipynb", lambda: '{"cells": [' + "[]," * 10**7 + "[]]}", "over 128 MB of memory"),
        ("a.ipynb", lambda: '{"cells": ' + "[" * 10**5, "not a notebook"),
        ("a.py", lambda: ANSWER + "x=[" + "1," * 490_000 + "]", "over 128 MB of memory"),
        ("a.py", lambda: ANSWER + "#" * 5 * 10**6, "the limit for a .py file"),
        (
            "a.ipynb",
            lambda: '{"cells": [{"source": "double = 1", "id": "' + "x" * 11 * 10**6 + '"}]}',
            "over 10 MB",
        ),
    ],
    ids=["wide JSON", "deep JSON", "wide syntax tree", "long script", "large result"],
)
def test_batch_grades_other_submissions_when_one_is_oversized(
    filename, make_content, cause, shop_entries, save_notebook, tmp_path
):
    (tmp_path / filename).write_text(make_content())
    submissions = [
        collect_files(tmp_path / filename),
        collect_files(save_notebook("b.ipynb", ANSWER)),
    ]
    limits = Limits(megabytes=128)
    entries = select_default_entries(
        submissions,
        [shop_entries["double"], replace(shop_entries["q_shop"], is_core=False)],
        limits,
    )
    batch = Batch([(submission, entries) for submission in submissions], limits)
    batch.grade_submissions()
    (oversized,), (ordinary,) = (row.exercises for row in batch.get_results().submissions)
    assert oversized.status == "error" and cause in oversized.message
    assert ordinary.passed


@pytest.mark.parametrize("depth", [400, 1500, 100_000])
@pytest.mark.parametrize("suffix", [".b", "+1", "()"])
def test_batch_does_not_return_failed_status_for_deeply_nested_code(
    suffix, depth, shop_entries, save_notebook
):
    path = save_notebook("a.ipynb", ANSWER, f"a{suffix * depth}()")
    batch = Batch([(collect_files(path), [shop_entries["double"]])])
    batch.grade_submissions()
    assert batch.get_results().submissions[0].exercises[0].status in ("passed", "error")


def test_reader_reports_crash_with_exit_code():
    reader = ReaderProcess(partial(os._exit, 3), Limits())
    try:
        assert "exit code 3" in reader.wait_for_result().message
    finally:
        reader.close()


def test_read_document_converts_memory_error_to_unreadable_file_error(save_notebook, monkeypatch):
    def raise_memory_error(*arguments):
        raise MemoryError

    monkeypatch.setattr(notebook, "_get_cells", raise_memory_error)
    with pytest.raises(UnreadableFileError, match="does not fit in memory"):
        read_document(save_notebook("a.ipynb", ANSWER))


def test_digest_is_computed_in_chunks(tmp_path):
    content = b"x" * 20 * 10**6
    (tmp_path / "a.ipynb").write_bytes(content)
    with assert_peak_memory_below(5):
        assert (
            collect_files(tmp_path / "a.ipynb").digest == hashlib.sha256(content).hexdigest()[:16]
        )


@pytest.mark.parametrize("line_count", [150_000, 5_000_000])
def test_is_checks_file_does_not_parse_large_script(line_count, tmp_path):
    (tmp_path / "a.py").write_text("lesson = 1\n" + "x = 1\n" * line_count)
    with assert_peak_memory_below(10), suppress(UnreadableFileError):
        assert not is_checks_file(read_document(tmp_path / "a.py"))


def test_open_zip_rejects_large_index_before_parsing(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_MEMBERS", 100)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for index in range(10_000):
            archive.writestr(str(index), "")
    with (
        assert_peak_memory_below(1),
        pytest.raises(UnreadableFileError, match="limit of 100 files"),
        archives.open_zip(tmp_path / "a.zip"),
    ):
        pass


def test_unpack_zip_continues_after_oversized_or_deep_member(tmp_path):
    with zipfile.ZipFile(tmp_path / "class.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("ada.py", ANSWER)
        archive.writestr("grace/" + "d/" * 3000 + "work.py", ANSWER)
        with archive.open("zoe.ipynb", "w") as member:
            for _ in range(110):
                member.write(b" " * 10**6)
    archives.unpack_zip(tmp_path / "class.zip", tmp_path / "class")
    assert read_document(tmp_path / "class/ada.py").cells[0].source == ANSWER
    assert [path.name for path in collect_files(tmp_path / "class/grace").files] == ["work.py"]
    with pytest.raises(UnreadableFileError, match="the limit is 100 MB"):
        read_document(tmp_path / "class/zoe.ipynb")


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux's path length limit")
def test_collect_files_lists_directories_deeper_than_recursion_limit(tmp_path):
    directories = [tmp_path / ("d/" * depth) for depth in range(1, 1100)]
    for directory in directories:
        directory.mkdir()
    (path := directories[-1] / "work.py").write_text(ANSWER)
    try:
        assert collect_files(tmp_path).files == (path,)
    finally:
        path.unlink()
        for directory in reversed(directories):
            directory.rmdir()
