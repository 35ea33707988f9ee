"""Tests that gradebook files from previous releases are migrated without data loss.

Each directory in data/91bb04c contains a roster and the files that release 91bb04c wrote for it.
Ada scored 4, Bob 0 with the override 1 and a comment, and Eve 1.5. Zoe has no submission.
"""

import json
import shutil
from pathlib import Path

import pytest

from .classroom import (
    CORRECT,
    DATA,
    FIRST_RUN,
    NOT_GRADED,
    UPDATE,
    read_rows,
    read_scores,
    run_grade,
    write_files,
    write_rows,
)

pytestmark = pytest.mark.usefixtures("course_directory")

PLATFORMS = ["canvas", "moodle", "moodle_gradebook", "blackboard", "brightspace"]


def copy_release_files(layout):
    shutil.copytree(DATA / "91bb04c" / layout, ".", dirs_exist_ok=True)


def edit_release_row(index, **cells):
    """Edit the student row at `index`. The keyword `grade` selects the platform's grade column."""
    rows = read_rows()
    headings = list(rows[0])
    if "grade" in cells:
        heading = "Grade" if "Grade" in headings else headings[headings.index("override") - 1]
        cells[heading] = cells.pop("grade")
    rows[index - 4] |= cells
    write_rows(rows)


def read_column(heading):
    return [row[heading] for row in read_rows()]


@pytest.mark.parametrize("layout", ["plain", *PLATFORMS])
def test_migration_preserves_verdicts_and_inputs_of_unedited_files(layout):
    copy_release_files(layout)
    old_rows = json.loads(Path("marks.json").read_bytes())["submissions"]
    for _ in range(2):
        run_grade(UPDATE)
        assert read_column("score") == ["4", "1", "1.5", "nothing handed in"]
        assert read_column("override") == ["", "1", "", ""]
        assert read_column("comment") == ["", "See me", "", ""]
        assert "instructor_notes" not in read_rows()[0]
    new_rows = json.loads(Path("marks.json").read_bytes())["submissions"]
    for old_row, new_row in zip(old_rows, new_rows, strict=True):
        assert old_row.items() <= new_row.items()


@pytest.mark.parametrize("command", [UPDATE, FIRST_RUN])
@pytest.mark.parametrize("layout", PLATFORMS)
def test_migration_applies_platform_layout_edits_to_worksheet_and_export(layout, command):
    copy_release_files(layout)
    scale = 1 if layout == "moodle_gradebook" else 2
    edit_release_row(0, grade="EX", room="B2")
    edit_release_row(1, override="2")
    edit_release_row(2, grade=str(3 * scale))
    edit_release_row(3, override="0")
    run_grade(f"{command} --export export.csv --max-points 8")
    assert read_column("override") == ["EX", "2", "3", "0"]
    assert read_column("room") == ["B2", "", "", ""]
    rows = read_rows("export.csv")
    [heading] = [name for name in rows[0] if name == "Grade" or "hw1" in name]
    expected = ["8", "EX"] if layout == "canvas" else []
    assert [row[heading] for row in rows] == [*expected, "4", "6", "0"]


@pytest.mark.parametrize("command", [UPDATE, "--update marks.csv", FIRST_RUN])
@pytest.mark.parametrize(
    ("index", "cells", "expected"),
    [
        (2, {"override": "2,5"}, "2.5"),
        (2, {"score": "2,5"}, "2.5"),
        (2, {"double": "2,5"}, "2.5"),
        (3, {"score": "2"}, "2"),
        (1, {"override": "3"}, "3"),
        (1, {"score": "3"}, "3"),
        (1, {"override": ""}, "0"),
        (1, {"override": "none"}, "0"),
    ],
)
def test_migration_converts_edited_score_to_override(command, index, cells, expected):
    copy_release_files("plain")
    edit_release_row(index, room="B2", **cells)
    for _ in range(2):
        run_grade(command)
        assert (read_column("score")[index], read_column("room")[index]) == (expected, "B2")


def test_migration_rejects_row_with_ambiguous_edit_state():
    copy_release_files("plain")
    edit_release_row(2, score="2", percent="50", double="2")
    assert "--prefer record" in run_grade(UPDATE, codes=[2])


def test_export_is_rejected_while_legacy_worksheet_is_unread():
    copy_release_files("canvas")
    output = run_grade("--update marks.json --roster book.csv --export export.csv", codes=[2])
    assert "Pass --csv marks.csv" in output


def test_regrade_overwrites_grade_exported_by_legacy_file():
    copy_release_files("moodle")
    [path] = Path("class").glob("Eve*/a.py")
    path.write_text(CORRECT)
    run_grade(f"--class class {UPDATE} --export export.csv")
    row = read_rows("export.csv")[2]
    assert row["Grade"] == "8" and row["Last modified (grade)"] != "-"


def test_migration_preserves_pending_submissions_of_interrupted_record():
    copy_release_files("plain")
    record = json.loads(Path("marks.json").read_bytes())
    record |= {"interrupted": True, "unfinished": ["class/eve.py"]}
    del record["submissions"][2:]
    Path("marks.json").write_text(json.dumps(record))
    Path("marks.csv").unlink()
    run_grade(UPDATE)
    assert read_column("score") == ["4", "1", NOT_GRADED, "nothing handed in"]


def test_update_preserves_all_data_of_first_release_report():
    """Update the two files that the first release wrote, after a manual edit of one score."""
    old = json.loads((DATA / "first_release.json").read_bytes())
    old["submissions"][0]["score"] = 3
    Path("marks.json").write_text(json.dumps(old))
    shutil.copy(DATA / "first_release.csv", "marks.csv")
    write_files({"smithjo_LATE_1103_9009_shop.py": CORRECT}, "late")
    shop = str(DATA.parents[1] / "grading/data/shop_exercises.py")
    run_grade(f"late/smithjo_LATE_1103_9009_shop.py {UPDATE} --only double", checks=shop)
    assert read_scores() == {
        "hoppergrace_1102": "3",
        "lovelaceada_1101": "4",
        "smithjo_1103": "4",
        "smithjo_1104": NOT_GRADED,
    }
    new = json.loads(Path("marks.json").read_bytes())["submissions"]
    for before, after in zip(old["submissions"], new, strict=True):
        for was, now in zip(before["exercises"], after["exercises"], strict=True):
            regraded = (after["name"], now["name"]) == ("smithjo_1103", "double")
            assert (was.items() <= now.items()) != regraded


@pytest.mark.parametrize("layout", ["plain", *PLATFORMS])
def test_migration_preserves_edited_notes_cell(layout):
    copy_release_files(layout)
    edit_release_row(0, notes="Oral exam on Monday")
    edit_release_row(1, notes=read_rows()[-3]["notes"] + " | Appealed")
    for _ in range(2):
        run_grade(UPDATE)
        assert read_column("instructor_notes") == ["Oral exam on Monday", "Appealed", "", ""]
        assert read_column("override") == ["", "1", "", ""]


def test_migration_preserves_edited_grade_when_note_is_overwritten():
    copy_release_files("canvas")
    edit_release_row(2, grade="7", notes="Regraded by hand")
    run_grade(UPDATE)
    assert read_column("override") == ["", "1", "3.5", ""]
