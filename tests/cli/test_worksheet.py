"""Tests that the worksheet and the record preserve data under edits and concurrent updates."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from retrylab.grading.gradebook import store

from .classroom import (
    CHECKS,
    CORRECT,
    FIRST_RUN,
    INCORRECT,
    NOT_GRADED,
    POSITIVE,
    UPDATE,
    call_during_grading,
    edit_row,
    raise_interrupt,
    read_rows,
    read_scores,
    run_grade,
    write_files,
    write_rows,
)

pytestmark = pytest.mark.usefixtures("course_directory")


def read_cells(name, *headings):
    [row] = [row for row in read_rows() if row["student"] == name]
    return [row[heading] for heading in headings]


@pytest.mark.parametrize(
    "command",
    [
        FIRST_RUN,
        f"--class class {UPDATE}",
        "--update marks.json",
        "--update marks.csv",
        "--class class --csv marks.csv",
    ],
)
def test_instructor_inputs_persist_across_commands_until_withdrawn(graded_class, command):
    edit_row("bob_3", override="2,5", comment="- see me\nsoon", penalty="-2")
    edit_row("bob_2", override="ex")
    for _ in range(2):
        run_grade(command)
        assert read_cells("bob_3", "score", "comment", "penalty") == [
            "2.5",
            "'- see me\nsoon",
            "-2",
        ]
        assert read_cells("bob_2", "score", "override") == ["excused", "EX"]
    edit_row("bob_3", override="none", comment="None", penalty="")
    for _ in range(2):
        run_grade(command)
        assert read_cells("bob_3", "score", "override", "comment", "penalty") == ["0", "", "", ""]


def test_update_preserves_cleared_override_and_warns(graded_class):
    edit_row("bob_3", override="2")
    run_grade(UPDATE)
    edit_row("bob_3", override="")
    assert "To remove it, enter none" in run_grade(UPDATE)
    assert read_scores()["bob_3"] == "2"


def test_update_regenerates_deleted_worksheet_from_record(graded_class):
    edit_row("bob_3", override="EX", comment="Ill", room="B2")
    write_rows([*read_rows(), {"student": "Total", "score": "4"}])
    run_grade(UPDATE)
    expected = Path("marks.csv").read_bytes()
    Path("marks.csv").unlink()
    run_grade(UPDATE)
    assert Path("marks.csv").read_bytes() == expected and b'"Total"' in expected


@pytest.mark.parametrize(
    "cells", [{"score": "3"}, {"double": "3"}, {"score": "3", "double": "3", "percent": "75"}]
)
def test_update_rejects_edited_score_until_resolved(graded_class, cells):
    edit_row("bob_3", **cells)
    edited = Path("marks.csv").read_bytes()
    assert "--prefer record" in run_grade(UPDATE, codes=[2])
    assert Path("marks.csv").read_bytes() == edited
    run_grade(f"{UPDATE} --prefer record")
    assert read_scores()["bob_3"] == "0"
    edit_row("bob_3", override="3", **cells)
    run_grade(UPDATE)
    assert read_scores()["bob_3"] == "3"


def test_stale_worksheet_does_not_revert_record(graded_class):
    edit_row("bob_3", override="1", comment="First", room="A")
    run_grade(UPDATE)
    outdated = Path("marks.csv").read_bytes()
    edit_row("bob_3", override="3", comment="none", room="B")
    run_grade(f"late/bob_LATE_2_9009_b.py {UPDATE}")
    Path("marks.csv").write_bytes(outdated)
    edit_row("ada_1", comment="Good")
    assert "'1' is outdated" in run_grade(UPDATE)
    assert read_scores() == {"ada_1": "4", "bob_2": "4", "bob_3": "3"}
    assert read_cells("bob_3", "comment", "room") + read_cells("ada_1", "comment") == [
        "",
        "B",
        "Good",
    ]


@pytest.mark.parametrize(("side", "expected"), [("worksheet", "1"), ("record", "3")])
def test_prefer_option_resolves_merge_conflict(graded_class, side, expected):
    edit_row("bob_3", override="3")
    run_grade(UPDATE)
    Path("marks.csv").write_bytes(graded_class[Path("marks.csv")])
    edit_row("bob_3", override="1")
    assert "--prefer worksheet or --prefer record" in run_grade(UPDATE, codes=[2])
    run_grade(f"{UPDATE} --prefer {side}")
    assert read_scores()["bob_3"] == expected


def test_update_merges_worksheet_inputs_into_restored_record(graded_class):
    edit_row("bob_3", override="3")
    run_grade(UPDATE)
    Path("marks.json").write_bytes(graded_class[Path("marks.json")])
    run_grade(UPDATE)
    assert read_scores()["bob_3"] == "3"


def test_update_preserves_added_columns_and_rows(graded_class):
    table = list(csv.reader(Path("marks.csv").read_text("utf-8-sig").splitlines()))
    table = [[*row[:5], "early", *row[5:], "x", "y", "z", ""] for row in table]
    table[0][5], table[0][-4:] = "inserted", ["Notes", "comment", "", "unused"]
    table = [["Autumn term"], *table, ["# checked"], ["", "1.33"], ["Total", "4"], ["Total", "5"]]
    with open("marks.csv", "w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows(table)
    for _ in range(2):
        run_grade(f"--class class {UPDATE}")
        headings = ["inserted", "Notes", "comment (2)", "column 17", "unused", "comment"]
        assert read_cells("ada_1", *headings) == ["early", "x", "y", "z", "", ""]
        assert [(row["student"], row["score"]) for row in read_rows()[3:]] == [
            ("Autumn term", ""),
            ("# checked", ""),
            ("", "1.33"),
            ("Total", "4"),
            ("Total", "5"),
        ]
    edit_row("Total", override="none")
    run_grade(UPDATE)
    assert "Total" not in read_scores()


def test_update_preserves_override_of_added_row_after_submission(graded_class):
    write_rows([*read_rows(), {"student": "eve", "override": "1"}])
    assert "matches no student" in run_grade(UPDATE)
    write_files({"eve.py": CORRECT}, "late")
    run_grade(f"late/eve.py {UPDATE}")
    assert read_cells("eve", "score", "double") == ["1", "4"]


def test_update_moves_edited_notes_to_added_column(graded_class):
    edit_row("bob_3", notes="Asked for an extension")
    for _ in range(2):
        run_grade(UPDATE)
        assert read_cells("bob_3", "notes", "instructor_notes") == ["", "Asked for an extension"]


def test_update_parses_worksheet_reformatted_by_spreadsheet():
    write_files({"007.py": INCORRECT, "008.py": POSITIVE})
    Path("list.csv").write_text("id,tutor\n007,Kim\n008,Kim\n009,Kim\n")
    run_grade(f"{FIRST_RUN} --roster list.csv")
    rows = read_rows()
    rows[1] |= {"score": "1,50", "double": "1,50", "percent": "37,5%", "tutor": "Max"}
    rows[2]["override"] = "3"
    write_rows(
        [
            {heading.title(): cell.removeprefix("00") for heading, cell in reversed(row.items())}
            for row in reversed(rows)
        ]
    )
    Path("list.csv").write_text("id,Tutor\n007,Lee\n008,Lee\n009,Lee\n")
    run_grade(UPDATE)
    assert read_scores() == {"007": "0", "008": "1.5", "009": "3"}


def test_new_roster_updates_only_unedited_roster_cells():
    write_files({"ada.py": CORRECT})
    Path("list.csv").write_text("username,tutor\nada,Kim\nbob,Kim\n")
    run_grade(f"{FIRST_RUN} --roster list.csv")
    edit_row("bob", tutor="Max")
    run_grade(UPDATE)
    Path("list.csv").write_text("username,tutor\nada,Lee\nbob,Lee\n")
    run_grade(f"{UPDATE} --roster list.csv")
    assert [row["tutor"] for row in read_rows()] == ["Lee", "Max"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"name,phone\nAda,1\n", "is not a worksheet"), (b"PK\3\4", "is a workbook")],
)
def test_csv_option_does_not_overwrite_unrelated_file(graded_class, content, cause):
    Path("marks.csv").write_bytes(content)
    assert cause in run_grade(UPDATE, codes=[2])
    assert Path("marks.csv").read_bytes() == content


def test_csv_option_rejects_worksheet_of_other_assignment(graded_class):
    edit_row("bob_3", override="3")
    Path("other.py").write_text(CHECKS.replace("def double(load)", "def triple(load)"))
    assert "would drop double" in run_grade(FIRST_RUN, checks="other.py", codes=[2])
    run_grade("--class class --json other.json", checks="other.py")
    output = run_grade("--update other.json --csv marks.csv", checks="other.py", codes=[2])
    assert "another record's worksheet" in output


def test_shard_merge_applies_edits_from_shard_worksheet(graded_class):
    write_files({"eve.py": INCORRECT}, "section")
    run_grade("--class section --json shard.json --csv shard.csv")
    edit_row("eve", path="shard.csv", override="2")
    run_grade(f"shard.json {UPDATE}")
    assert read_scores()["eve"] == "2"


def test_repeated_late_update_preserves_grade_of_other_lesson():
    other_checks = CHECKS.replace("hw1", "hw2").replace("def double(", "def twice(")
    Path("both.py").write_text(CHECKS + other_checks)
    write_files({"ada.py": INCORRECT + "\n" + CORRECT.replace("double", "twice")})
    write_files({"ada.py": CORRECT}, "late")
    run_grade(FIRST_RUN, checks="both.py")
    for _ in range(2):
        run_grade(f"late/ada.py {UPDATE}", checks="both.py")
        assert read_cells("ada", "double", "twice") == ["4", "4"]


def test_update_grades_newer_attempt_with_superseded_digest(graded_class):
    run_grade(f"late/bob_LATE_2_9009_b.py {UPDATE}")
    write_files({"bob_2_9010_a.py": INCORRECT}, "resubmitted")
    run_grade(f"--class resubmitted {UPDATE}")
    assert read_scores()["bob_2"] == "0"


def test_save_merges_worksheet_modified_during_regrade(graded_class):
    with call_during_grading(lambda: edit_row("bob_3", override="2", comment="Late")):
        run_grade(f"--class class {UPDATE}")
    assert read_cells("bob_3", "score", "comment") == ["2", "Late"]


def test_save_merges_worksheet_modified_during_record_write(graded_class, monkeypatch):
    write_record, overrides = store.write_record, ["2"]

    def write_and_edit_worksheet(*arguments, **options):
        write_record(*arguments, **options)
        if overrides:
            edit_row("bob_3", override=overrides.pop())

    monkeypatch.setattr(store, "write_record", write_and_edit_worksheet)
    run_grade(UPDATE)
    assert read_scores()["bob_3"] == "2"


def test_invalid_concurrent_edit_preserves_worksheet_and_verdicts(graded_class):
    with call_during_grading(lambda: edit_row("bob_3", override="two")):
        output = run_grade(f"late/bob_LATE_2_9009_b.py {UPDATE} --feedback pages", codes=[2])
    assert "override must be a number, EX or none, got 'two'" in output
    assert not Path("pages").exists()
    edit_row("bob_3", override="2")
    run_grade(UPDATE)
    assert read_scores() == {"ada_1": "4", "bob_2": "4", "bob_3": "2"}


def test_concurrent_updates_preserve_all_students(graded_class):
    names = ["eve", "kim", "max", "zoe"]
    write_files({f"{name}.py": CORRECT for name in names}, "late")
    command = [sys.executable, "-m", "retrylab", "grade", "--exercises", "twice_checks.py"]
    processes = [subprocess.Popen([*command, f"late/{name}.py", *UPDATE.split()]) for name in names]
    assert [process.wait(120) for process in processes] == [0] * len(names)
    assert {name: read_scores()[name] for name in names} == dict.fromkeys(names, "4")


@pytest.mark.parametrize("outputs", ["--json marks.json --csv marks.csv", "--csv marks.csv"])
def test_interrupted_initial_run_lists_all_students_and_is_resumable(outputs):
    write_files({"ada.py": CORRECT, "bob.py": INCORRECT, "eve.py": CORRECT})
    Path("list.txt").write_text("ada\nbob\neve\nzoe\n")
    with call_during_grading(raise_interrupt):
        run_grade(f"--class class --roster list.txt {outputs} --jobs 1", codes=[130])
    assert list(read_scores().values()) == ["4", NOT_GRADED, NOT_GRADED, "nothing handed in"]
    assert "interrupted" in read_cells("eve", "notes")[0]
    edit_row("eve", comment="Well done")
    run_grade(f"--class class {outputs}")
    assert list(read_scores().values()) == ["4", "0", "4", "nothing handed in"]
    assert read_cells("eve", "notes", "comment") == ["", "Well done"]


def test_interrupted_regrade_preserves_grades_of_pending_submissions(graded_class):
    write_files({"ada_1_9001_a.py": POSITIVE, "bob_3_9003_a.py": CORRECT})
    with call_during_grading(raise_interrupt):
        run_grade(f"{FIRST_RUN} --feedback pages --jobs 1", codes=[130])
    assert read_scores() == {"ada_1": "1.5", "bob_2": "0", "bob_3": "0"}
    assert "interrupted" in read_cells("bob_3", "notes")[0] and not Path("pages").exists()
    run_grade(FIRST_RUN)
    assert read_scores() == {"ada_1": "1.5", "bob_2": "0", "bob_3": "4"}


def test_interrupted_non_class_run_preserves_previous_report():
    write_files({"ada.py": CORRECT, "bob.py": CORRECT})
    command = "class/ada.py class/bob.py --json out.json --jobs 1"
    run_grade(command)
    expected = Path("out.json").read_bytes()
    with call_during_grading(raise_interrupt):
        run_grade(command, codes=[130])
    assert Path("out.json").read_bytes() == expected


def test_reports_exclude_ungraded_submission_from_mean_and_omit_zero_score(monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    write_files({"ada.py": CORRECT, "bob.ipynb": '{"cel', "eve.py": INCORRECT})
    run_grade(FIRST_RUN)
    edit_row("eve", override="EX")
    assert "1 graded, mean 100%" in run_grade(f"{UPDATE} --html report.html --feedback pages")
    assert "bob: could not grade" in Path("report.html").read_text("utf-8")
    assert "bob</code>: could not grade" in Path("summary.md").read_text("utf-8")
    assert "0 / 4" not in Path("pages/bob.html").read_text("utf-8")
    assert "Score: could not grade" in run_grade("class/bob.ipynb --gradescope results.json")
    assert "score" not in json.loads(Path("results.json").read_bytes())["tests"][0]


@pytest.mark.parametrize("heading", ["percent", "max_score"])
def test_update_rejects_edited_percent_or_max_score(graded_class, heading):
    edit_row("bob_3", **{heading: "90"})
    assert f"{heading} is computed" in run_grade(UPDATE, codes=[2])
    assert read_cells("bob_3", heading) == ["90"]


def test_update_preserves_edited_late_cell(graded_class):
    edit_row("bob_3", late="extension to Friday")
    for _ in range(2):
        run_grade(UPDATE)
        assert read_cells("bob_3", "late", "instructor_late") == ["", "extension to Friday"]


def test_update_does_not_duplicate_copied_row_without_checksum_column(graded_class):
    rows = read_rows()
    write_rows([*rows, rows[0] | {"student": "auditor"}])
    run_grade(UPDATE)
    write_rows([{h: cell for h, cell in row.items() if h != "checksum"} for row in read_rows()])
    run_grade(UPDATE)
    assert [row["student"] for row in read_rows()] == ["ada_1", "bob_2", "bob_3", "auditor"]


def test_update_warns_about_missing_worksheet(graded_class):
    Path("marks.csv").rename("renamed.csv")
    assert "The worksheet marks.csv is missing" in run_grade("--update marks.json")
