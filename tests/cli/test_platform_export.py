"""Tests that `--export` writes each platform's format and preserves grades entered elsewhere."""

import json
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest

from .classroom import (
    CORRECT,
    FIRST_RUN,
    INCORRECT,
    POSITIVE,
    UPDATE,
    edit_row,
    read_rows,
    run_grade,
    write_files,
)

pytestmark = pytest.mark.usefixtures("course_directory")

EXPORT = "--export export.csv"
WITH_ROSTER = f"{FIRST_RUN} --roster book.csv {EXPORT}"
MOODLE_HEADER = (
    "Identifier,Full name,Group,Grade,Maximum Grade,Last modified (grade),Feedback comments\n"
)


def read_export():
    return Path("export.csv").read_text("utf-8-sig").splitlines()


def read_canvas_grades():
    return {row["ID"]: [*row.values()][-1] for row in read_rows("export.csv") if row["ID"]}


def write_canvas_roster(columns=None, grades=("", "", "")):
    columns = columns or {"hw1 (5)": 8}
    lines = [
        f"Student,ID,Section,{','.join(columns)}",
        f"Points Possible,,,{','.join(map(str, columns.values()))}",
    ]
    lines += [
        f"{name},{index},A,{grade}"
        for index, (name, grade) in enumerate(zip(["ada", "bob", "eve"], grades, strict=True), 1)
    ]
    Path("book.csv").write_text("\n".join(lines))


@pytest.mark.parametrize(
    ("filename", "roster", "options", "expected"),
    [
        (
            "lada_LATE_1_9001_a.py",
            "Student,ID,Section,Quiz (8),Homework 1 (9),Final Score\n"
            '    Points Possible,,,4,10,(read only)\n"L, Ada",1,A,3,,9\n"H, Grace",2,A,1,EX,9\n',
            "",
            ["Student,ID,Section,Homework 1 (9)", "Points Possible,,,10", '"L, Ada",1,A,3.75'],
        ),
        (
            "Ada L_7_assignsubmission_file_/a.py",
            MOODLE_HEADER
            + "Participant 7,Ada L,,,100.00,-,Hi\nParticipant 8,Grace H,,,100.00,-,\n",
            "",
            ["Identifier,Full name,Grade,Last modified (grade)", "Participant 7,Ada L,37.5,-"],
        ),
        (
            "Ada L_7_assignsubmission_file_a.py",
            "First name,Last name,Email address,Assignment: Essay (Real),Course total (Real),"
            "Last downloaded from this course\nAda,L,a@x.edu,9,9,17\nGrace,H,g@x.edu,-,-,17\n",
            "--max-points 100",
            ["First name,Last name,Email address,hw1", "Ada,L,a@x.edu,37.5"],
        ),
        (
            "HW_a_l_attempt_2026-01-02-10-00-00_a.py",
            "Last Name\tFirst Name\tUsername\tTotal [Total Pts: up to 8 Score] |1\t"
            "Lab [Total Pts: 8 Score] |2\nL\tAda\ta_l\t\tNeeds Grading\nH\tGrace\tl\t\t\n",
            "",
            [
                '"Last Name","First Name","Username","Lab [Total Pts: 8 Score] |2"',
                '"L","Ada","a_l","3"',
            ],
        ),
        (
            "HW_al_attempt_2026-01-02-10-00-00_a.py",
            "Last Name,Username,HW 1 [Total Pts: 100 Percentage] |2\nL,al,\n",
            "",
            ['"Last Name","Username","HW 1 [Total Pts: 100 Percentage] |2"', '"L","al","37.5"'],
        ),
        (
            "1-5 - Ada L - Jan 9, 2026 1159 AM/a.py",
            "OrgDefinedId,Last Name,First Name,HW1 Points Grade <Numeric MaxPoints:8>,"
            "End-of-Line Indicator\n#11,L,Ada,,#\n#12,H,Grace,,#\n",
            "",
            [
                "OrgDefinedId,HW1 Points Grade <Numeric MaxPoints:8>,End-of-Line Indicator",
                "#11,3,#",
            ],
        ),
    ],
    ids=["Canvas", "Moodle", "Moodle's gradebook", "Blackboard", "Percentage", "Brightspace"],
)
def test_export_contains_only_graded_students_and_required_columns(
    filename, roster, options, expected
):
    write_files({filename: POSITIVE})
    Path("book.csv").write_text(roster, encoding="utf-16" if "\t" in roster else "utf-8")
    run_grade(f"{WITH_ROSTER} {options}")
    assert read_export() == expected
    Path("book.csv").unlink()
    run_grade(f"--class class --update marks.json {EXPORT}")
    assert read_export() == expected
    assert read_rows()[0]["score"] == "1.5"


@pytest.mark.parametrize(
    "roster",
    [
        "First name,Last name,Username,Assignment: hw1 (Real),Course total (Real)\nAda,L,ada,-,-\n",
        "Identifier,Full name,Grade,Scale,Last modified (grade)\nParticipant 1,ada,,No Yes,-\n",
        "Last Name,Username,hw1 |2\nL,ada,\n",
        "Last Name,Username,hw1 [Total Pts: 20 Percentage] |2\nL,ada,\n",
        "Last Name,Username,hw1 [Total Pts: 100 Letter] |2\nL,ada,\n",
        "Username,hw1 Points Grade,End-of-Line Indicator\nada,,#\n",
        "Student,ID,Section,hw1 (5)\nada,1,A,\n",
        "Student,ID,Section,hw1 (5)\nPoints Possible,,,0\nada,1,A,\n",
    ],
)
def test_export_rejects_unknown_max_points_before_grading(roster):
    write_files({"ada.py": CORRECT})
    Path("book.csv").write_text(roster)
    assert "--max-points" in run_grade(WITH_ROSTER, codes=[2])
    assert not Path("export.csv").exists() and not Path("marks.json").exists()


@pytest.mark.parametrize(
    ("columns", "options", "cause"),
    [
        ({"hw1 (5)": '"1,000"'}, [], "must be a plain number, got '1,000'"),
        ({"hw1 (5)": 8}, ["--column", "ID"], "must name a grade column"),
        ({"hw1 (5)": 8}, ["--max-points", "10"], "states 8"),
        ({"Lab 1 resit (5)": 8}, ["--column", "Lab 1"], "may be 'Lab 1 resit (5)'"),
        ({"HW1 (5)": 8, "Homework 1 (6)": 8}, [], "--column"),
    ],
)
def test_export_rejects_ambiguous_grade_column(columns, options, cause):
    write_files({"ada_1_9001_a.py": CORRECT})
    write_canvas_roster(columns)
    assert cause in run_grade(WITH_ROSTER, *options, codes=[2])


@pytest.mark.parametrize(
    ("options", "heading"),
    [([], "hw1"), (["--column", "Lab 1"], "Lab 1"), (["--column", "lab 02"], "Lab 2 (7)")],
)
def test_export_does_not_select_column_of_other_assignment(options, heading):
    write_files({"ada_1_9001_a.py": CORRECT})
    write_canvas_roster({"Essay (5)": 4, "Lab 10 (6)": 10, "Lab 2 (7)": 8, "Lab 20 (8)": 8})
    run_grade(WITH_ROSTER, *options)
    assert read_export()[0] == f"Student,ID,Section,{heading}"
    run_grade(f"--update marks.json --roster book.csv {EXPORT}")
    assert read_export()[0] == f"Student,ID,Section,{heading}"


def test_grade_suggests_export_flag_for_platform_roster():
    write_files({"ada_1_9001_a.py": CORRECT})
    write_canvas_roster()
    assert "--export FILE" in run_grade(f"{FIRST_RUN} --roster book.csv")


def test_export_does_not_overwrite_worksheet(graded_class):
    write_canvas_roster()
    for path in graded_class:
        output = run_grade(f"--class class --roster book.csv --export {path}", codes=[2])
        assert "may have overrides" in output and path.read_bytes() == graded_class[path]


def test_export_omits_ungraded_submission_without_override():
    write_files({"ada_1_9001_a.py": CORRECT, "bob_2_9002_a.pdf": ""})
    write_canvas_roster()
    assert "Not exported: bob (2)" in run_grade(WITH_ROSTER)
    assert read_canvas_grades() == {"1": "8"}
    edit_row("bob (2)", override="1")
    edit_row("eve (3)", override="EX")
    run_grade(f"--update marks.json {EXPORT}")
    assert read_canvas_grades() == {"1": "8", "2": "2", "3": "EX"}


def test_export_overwrites_platform_grade_only_with_force_export():
    write_files(
        {"ada_1_9001_a.py": INCORRECT, "bob_2_9002_a.py": INCORRECT, "eve_3_9003_a.py": INCORRECT}
    )
    write_canvas_roster()
    run_grade(WITH_ROSTER)
    write_files(
        {"ada_1_9001_a.py": CORRECT, "bob_2_9002_a.py": CORRECT, "eve_3_9003_a.py": CORRECT}
    )
    write_canvas_roster(grades=("0.00", "5.00", "EX"))
    assert "--force-export" in run_grade(WITH_ROSTER)
    assert read_canvas_grades() == {"1": "8"}
    edit_row("bob (2)", override="3")
    for _ in range(2):
        run_grade(WITH_ROSTER)
        assert read_canvas_grades() == {"1": "8", "2": "6"}
    run_grade(f"{WITH_ROSTER} --force-export")
    assert read_canvas_grades() == {"1": "8", "2": "6", "3": "8"}


@pytest.mark.parametrize("name", ["teama", "project1", "20231234zhangsan", "20231234"])
def test_export_matches_canvas_file_by_student_id(name):
    write_files({f"{name}_1_9001_a.py": CORRECT})
    write_canvas_roster()
    run_grade(WITH_ROSTER)
    assert read_canvas_grades() == {"1": "8"}


def test_export_requires_force_export_for_differing_canvas_group_grades():
    write_files({"teama_1_9001_a.py": CORRECT})
    Path("book.csv").write_text(
        "Student,ID,Section,Group,hw1 (5)\nPoints Possible,,,,8\n"
        "ada,1,A,Team A,\nbob,2,A,Team A,\neve,3,A,Team B,\n"
    )
    run_grade(WITH_ROSTER)
    assert read_canvas_grades() == {"1": "8", "2": "8"}
    edit_row("bob (2)", override="0")
    assert "assign grades individually" in run_grade(WITH_ROSTER)
    assert read_canvas_grades() == {}
    run_grade(f"{WITH_ROSTER} --force-export")
    assert read_canvas_grades() == {"1": "8", "2": "0"}


def test_export_supports_individual_grade_in_moodle_group():
    write_files({"Red_3_assignsubmission_file/a.py": CORRECT})
    Path("book.csv").write_text(
        MOODLE_HEADER + "Participant 7,Ada L,Red,,8\nParticipant 8,Bob B,Red,,8"
    )
    run_grade(WITH_ROSTER)
    edit_row("Bob B (8)", override="1")
    run_grade(f"--class class {UPDATE} {EXPORT}")
    assert [row["Grade"] for row in read_rows("export.csv")] == ["8", "2"]


def test_moodle_export_updates_modification_time_only_for_regraded_students():
    files = {f"{name}_assignsubmission_file/a.py": INCORRECT for name in ("Ada L_7", "Bob B_8")}
    write_files(files)
    Path("book.csv").write_text(
        MOODLE_HEADER + "Participant 7,Ada L,,,8,-\nParticipant 8,Bob B,,,8,-"
    )
    run_grade(WITH_ROSTER)
    import_time = datetime.now(UTC).replace(microsecond=0)
    write_files({"Ada L_7_assignsubmission_file/a.py": CORRECT})
    for _ in range(2):
        run_grade(WITH_ROSTER)
        regraded, unchanged = (row["Last modified (grade)"] for row in read_rows("export.csv"))
        assert datetime.fromisoformat(regraded) >= import_time and unchanged == "-"


@pytest.mark.parametrize("comment", ['Print \\"a\\", then b', "Ends, with \\", "=1 <b>&\n\\n"])
def test_moodle_export_parses_in_php_with_escaped_comment(require_dependency, comment):
    write_files({f"{name}_assignsubmission_file/a.py": CORRECT for name in ("Ada L_7", "Bob B_8")})
    rows = "Participant 7,Ada L,,,8,-,\nParticipant 8,Bob B,,,8,-,Earlier feedback\n"
    Path("book.csv").write_text(MOODLE_HEADER + rows)
    run_grade(WITH_ROSTER)
    edit_row("Ada L (7)", comment=comment)
    run_grade(WITH_ROSTER)
    script = r"""
        $file = fopen("export.csv", "r");
        fgets($file);
        while ($row = fgetcsv($file, 0, ",", '"', "\\")) {
            $text = html_entity_decode(strip_tags(str_replace("<br>", "\n", $row[4])));
            $rows[] = [count($row), strtotime($row[3]) > time() - 3600, $text];
        }
        echo json_encode($rows);
    """
    parsed = json.loads(subprocess.check_output([require_dependency(program="php"), "-r", script]))
    assert parsed == [[5, True, comment], [5, False, "Earlier feedback"]]


@pytest.mark.parametrize("grade", ["B+", "complete", "Incomplete", "优"])
def test_export_preserves_non_numeric_platform_grade(grade):
    write_files({"ada_1_9001_a.py": CORRECT, "bob_2_9002_a.py": CORRECT})
    write_canvas_roster(grades=(grade, "-", ""))
    assert "Not exported: ada (1)" in run_grade(WITH_ROSTER)
    assert read_canvas_grades() == {"2": "8"}


def test_default_column_excludes_letter_graded_assignment():
    write_files({"ada_1_9001_a.py": CORRECT})
    write_canvas_roster({"Essay (5)": 10}, grades=("", "A", "B"))
    run_grade(WITH_ROSTER)
    assert read_export()[0] == "Student,ID,Section,hw1"
