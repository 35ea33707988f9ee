"""Tests of class grading with `retrylab grade`: submissions, rosters, regrades and reports."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from .classroom import (
    BLANK,
    CHECKS,
    CHECKS_WITH_HIDDEN_CASE,
    CORRECT,
    INCORRECT,
    NOT_GRADED,
    POSITIVE,
    UPDATE,
    edit_row,
    read_rows,
    read_scores,
    run_grade,
    write_files,
)

pytestmark = pytest.mark.usefixtures("course_directory")


def build_attempt_filename(day, name):
    return f"HW_ada_attempt_2026-01-{day:02}-10-00-00_{name}"


IMPORTS = "from helpers import K\ndef double(n):\n    return K * n"


@pytest.mark.parametrize(
    ("files", "score", "note"),
    [
        ({"ada/twice.ipynb": CORRECT, "ada/zz.py": CHECKS}, "4", ""),
        ({"ada/twice.ipynb": BLANK, "ada/twice_checks.py": CHECKS}, "0", ""),
        ({"ada/a.pdf": "", "ada/twice_checks.py": CHECKS}, NOT_GRADED, "a.pdf"),
        ({"ada.ipynb": CORRECT, "twice_checks.py": CHECKS}, "4", ""),
        ({"ada/twice (1).ipynb": CORRECT, "ada/zz.ipynb": INCORRECT}, "4", "also in zz.ipynb"),
        ({"ada/a.ipynb": CORRECT, "ada/Untitled3.ipynb": INCORRECT}, "4", "also in Untitled3"),
        ({"ada/twice.ipynb": BLANK, "ada/test.ipynb": CORRECT}, "4", "twice.ipynb is blank"),
        (
            {
                build_attempt_filename(2, "twice.ipynb"): CORRECT,
                build_attempt_filename(10, "old.py"): INCORRECT,
            },
            "0",
            "2 attempts",
        ),
        (
            {
                build_attempt_filename(2, "a.py"): CORRECT,
                build_attempt_filename(3, "a.ipynb"): '{"cel',
            },
            NOT_GRADED,
            "damaged",
        ),
        (
            {build_attempt_filename(2, "a.py"): CORRECT, build_attempt_filename(3, "a.pdf"): ""},
            "4",
            "does not replace it",
        ),
        ({build_attempt_filename(2, "")[:-1] + ".txt": "Name: Ada"}, NOT_GRADED, "No notebook"),
        (
            {
                "1-5 - Ada - Jan 9, 2026 1159 AM/z.py": INCORRECT,
                "1-5 - Ada - Jan 9, 2026 1201 AM/zz.py": INCORRECT,
                "1-5 - Ada - Jan 9, 2026 105 PM/a.py": CORRECT,
            },
            "4",
            "2026-01-09 13:05:00 was graded",
        ),
        ({"ada_1_9001_twice.ipynb": INCORRECT, "ada_1_9002_final.ipynb": CORRECT}, "4", "also in"),
        ({"ada_1_9001_twice.ipynb": CORRECT, "ada_1_9002_test.ipynb": INCORRECT}, "4", "also in"),
        (
            {
                "ada_1_9001_twice.ipynb": IMPORTS,
                "ada_1_9002_helpers.py": "K = 1",
                "ada_1_9003_helpers-1.py": "K = 2",
            },
            "4",
            "helpers.py is taken from ada_1_9003_helpers-1.py",
        ),
    ],
)
def test_grade_selects_expected_file_and_reports_selection(files, score, note):
    write_files(files)
    run_grade("--class class --csv marks.csv")
    [row] = read_rows()
    assert row["score"] == score and note in row["notes"] and bool(note) == bool(row["notes"])


def test_grade_prefers_most_common_notebook_name():
    write_files({"ada/a.ipynb": CORRECT, "ada/b.ipynb": INCORRECT, "bob/a.ipynb": CORRECT})
    run_grade("--class class --csv marks.csv")
    assert read_scores() == {"ada": "4", "bob": "4"}


def test_nested_platform_download_is_not_treated_as_one_student():
    write_files({"ada_1_9001_a.py": CORRECT, "bob_2_9002_a.py": INCORRECT}, "class/monday")
    write_files({"eve.py": CORRECT})
    for call in ("--class class", "class/monday"):
        assert "several students' submissions" in run_grade(call, codes=[2])
    shutil.move(shutil.make_archive("all", "zip", "class/monday"), "class/monday")
    assert "match no student: all.zip" in run_grade("--class class/monday --csv marks.csv")
    assert read_scores() == {"ada_1": "4", "bob_2": "0"}


def test_submission_cannot_import_another_students_file():
    parent_import_source = (
        "import sys\nsys.path.append('..')\nfrom ada import double as d\ndouble = d"
    )
    write_files(
        {
            "ada.py": CORRECT,
            "bob.ipynb": "from ada import double",
            "eve/a.ipynb": parent_import_source,
        }
    )
    write_files({"jo_1_9001_a.ipynb": IMPORTS, "al_2_9002_helpers.py": "K = 2"})
    run_grade("--class class --csv marks.csv")
    assert read_scores() == {
        "ada": "4",
        "al_2": "0",
        **dict.fromkeys(["bob", "eve", "jo_1"], NOT_GRADED),
    }


def test_class_zip_is_graded_like_class_directory():
    write_files({"ada.py": CORRECT, "grace/a.py": INCORRECT})
    with zipfile.ZipFile("class/eve.zip", "w") as own:
        own.writestr("hw/helpers.py", "K = 2")
        own.writestr("hw/a.py", IMPORTS)
    shutil.make_archive("export", "zip", base_dir="class")
    run_grade("--class export.zip --csv marks.csv")
    assert read_scores() == {"ada": "4", "eve": "4", "grace": "0"}
    assert Path(read_rows()[0]["path"]) == Path("export.zip/class/ada.py")


@pytest.mark.parametrize(
    ("answer", "score", "message"),
    [
        (POSITIVE, 1.5, "Twice -77 is -154."),
        ("def double(n):\n    return 0 if n == 3 else 2 * n", 1, "Twice 3 is 6."),
        ("def double(n):\n    return 4", 0, "Twice 3 is 6.\nIt also fails in: a negative."),
        ("def double(n):\n    return 0 if n == 2 else 2 * n", 0, "Twice 2 is 4."),
    ],
)
def test_partial_points_require_cases_without_points_to_pass(answer, score, message):
    write_files({"ada.py": answer})
    run_grade("class/ada.py --json marks.json", codes=[1])
    [verdict] = json.loads(Path("marks.json").read_bytes())["submissions"][0]["exercises"]
    assert (verdict["score"], verdict["message"]) == (score, message)


def test_case_points_above_exercise_total_are_reported_as_check_error():
    write_files({"ada.py": CORRECT})
    Path("twice_checks.py").write_text(CHECKS.replace("points=4", "points=2"))
    assert "must not exceed the exercise's points=2" in run_grade("class/ada.py", codes=[1])


def test_roster_produces_row_per_student_and_reports_unmatched_submissions():
    write_files({"ada.py": CORRECT, "mallory.py": CORRECT})
    Path("list.csv").write_text("username,tutor\ngrace,Kim\nada,=1+1\n")
    output = run_grade("--class class --roster list.csv --csv marks.csv")
    assert "Matches nobody on the roster: mallory" in output
    assert read_scores() == {"grace": "nothing handed in", "ada": "4", "mallory": "4"}
    assert [row["tutor"] for row in read_rows()] == ["Kim", "'=1+1", ""]


@pytest.mark.parametrize("roster", ["list.txt", "book.csv"])
@pytest.mark.parametrize("report", ["--csv marks.csv", "--json marks.json"])
def test_grade_without_update_does_not_overwrite_class_record_with_single_file(roster, report):
    write_files({"ada_1_9001_a.py": BLANK, "bob_2_9002_a.py": BLANK})
    Path("book.csv").write_text("Student,ID,Section,hw1 (5)\nada,1,A\nbob,2,A\n")
    Path("list.txt").write_text("ada\nbob\n")
    for _ in range(2):
        run_grade(f"--class class --roster {roster} {report}")
    output = run_grade(f"class/bob_2_9002_a.py --roster {roster} {report}", codes=[2])
    assert "would drop ada" in output and "Add --update" in output


def test_late_submission_is_not_reverted_by_class_regrade(graded_class):
    for call in ("late/bob_LATE_2_9009_b.py", "--class class"):
        run_grade(f"{call} {UPDATE}")
        assert read_scores() == {"ada_1": "4", "bob_2": "4", "bob_3": "0"}
        assert [row["late"] for row in read_rows()] == ["", "late", ""]
    run_grade(f"class/bob_2_9002_a.py {UPDATE}")
    assert read_scores()["bob_2"] == "0"


def test_class_regrade_preserves_late_submission_with_plain_filename():
    write_files({"ada.py": INCORRECT, "bob.py": INCORRECT})
    write_files({"ada/twice.py": CORRECT}, "late")
    run_grade("--class class --json marks.json")
    run_grade(f"late/ada/twice.py {UPDATE}")
    assert "ada: Not regraded from" in run_grade(f"--class class {UPDATE}")
    assert read_scores() == {"ada": "4", "bob": "0"}
    write_files({"ada.py": POSITIVE})
    run_grade(f"--class class {UPDATE}")
    assert read_scores() == {"ada": "1.5", "bob": "0"}


def test_late_submission_does_not_create_duplicate_row():
    write_files({"hw_12345.py": INCORRECT, "hw_12346.py": INCORRECT, "ada.py": INCORRECT})
    write_files({"hw_12345.py": CORRECT, "Ada (1).py": CORRECT}, "late")
    write_files({"Eve E_7_assignsubmission_file/a.py": CORRECT}, "CS101-hw-55")
    run_grade("--class class --json marks.json")
    run_grade(f"late/hw_12345.py {UPDATE}")
    assert "may be ada's" in run_grade(UPDATE, "late/Ada (1).py", codes=[2])
    assert "Pass it to --class" in run_grade(f"CS101-hw-55 {UPDATE}", codes=[2])
    assert read_scores() == {"12345": "4", "12346": "0", "ada": "0"}


def test_late_submission_is_matched_by_stored_roster():
    write_files({"lovelaceada_1_9001_a.py": BLANK})
    write_files({"hoppergrace_LATE_2_9002_a.py": CORRECT}, "late")
    Path("list.txt").write_text("Ada Lovelace\nGrace Hopper\n")
    run_grade("--class class --roster list.txt --json marks.json --csv marks.csv")
    Path("list.txt").unlink()
    assert "Pass --roster again" in run_grade("--class late --update marks.csv", codes=[2])
    for call in ("", "--class late"):
        run_grade(f"{call} {UPDATE}")
    assert read_scores() == {"Ada Lovelace": "0", "Grace Hopper": "4"}


def test_joined_record_does_not_replace_override_and_reports_conflict(graded_class):
    write_files({"ada_1_9001_a.py": INCORRECT})
    edit_row("bob_3", override="2")
    run_grade(UPDATE)
    run_grade("class/ada_1_9001_a.py --update marks.json --json other.json")
    edit_row("bob_3", override="3")
    run_grade(UPDATE)
    assert "several records: ada_1\n" in run_grade(f"other.json {UPDATE}")
    assert read_scores()["bob_3"] == "3" and "had the override '2'" in read_rows()[2]["notes"]


def test_update_preserves_grade_when_submission_directory_is_empty():
    write_files({"ada/a.py": CORRECT, "bob/a.py": CORRECT})
    run_grade("--class class --json marks.json")
    Path("class/bob/a.py").unlink()
    assert "bob: Not regraded" in run_grade(f"--class class {UPDATE}")
    assert read_scores() == {"ada": "4", "bob": "4"}


def test_unreadable_or_unidentified_late_submission_keeps_grades(graded_class):
    write_files({"ada_1_9010_a.pdf": "", "homework.py": INCORRECT}, "late")
    run_grade(f"late/ada_1_9010_a.pdf {UPDATE}")
    assert (
        read_scores()["ada_1"] == "4"
        and "Not regraded from ada_1_9010_a.pdf" in read_rows()[0]["notes"]
    )
    assert "does not identify a student" in run_grade(f"late/homework.py {UPDATE}", codes=[2])


def test_override_can_be_set_and_withdrawn_in_json(graded_class):
    for override, score in ((3, "3"), (2, "2"), ("none", "0")):
        report = json.loads(Path("marks.json").read_bytes())
        report["submissions"][1] |= {"override": override, "comment": "Hi"}
        Path("marks.json").write_text(json.dumps(report))
        run_grade(f"class/bob_2_9002_a.py {UPDATE}")
        assert (read_rows()[1]["score"], read_rows()[1]["comment"]) == (score, "Hi")


@pytest.mark.parametrize("kind", ["json", "csv"])
def test_joining_shards_does_not_replace_submission_with_missing_row(kind):
    Path("list.txt").write_text("ada\nbob\neve\n")
    for name, answer in (("ada", CORRECT), ("bob", INCORRECT)):
        write_files({f"{name}.py": answer}, name)
        run_grade(f"--class {name} --roster list.txt --{kind} {name}.{kind}")
    run_grade(f"bob.{kind} --update ada.{kind} --json all.json --csv marks.csv")
    assert read_scores() == {"ada": "4", "bob": "0", "eve": "nothing handed in"}


@pytest.mark.parametrize("report", ["--csv marks.csv", "--json marks.json"])
def test_gradebook_is_not_replaced_by_run_with_fewer_students(graded_class, report):
    output = run_grade(f"late/bob_LATE_2_9009_b.py {report}", codes=[2])
    assert "would drop ada_1" in output and "Add --update" in output
    assert {path: path.read_bytes() for path in graded_class} == graded_class


PUBLIC_CHECKS = CHECKS.rpartition("    yield")[0]


@pytest.mark.parametrize(
    ("checks", "text", "files", "is_visible"),
    [
        ("twice_checks.py", CHECKS, {}, True),
        ("twice_checks.py", CHECKS, {"ada/twice_checks.py": CHECKS}, True),
        ("twice_checks.py", CHECKS_WITH_HIDDEN_CASE, {}, False),
        ("twice_hidden.py", CHECKS, {}, False),
        ("twice_checks.py", CHECKS, {"ada/twice_checks.py": PUBLIC_CHECKS}, False),
        ("full.py", CHECKS, {"ada/b.ipynb": "check(double, exercises='twice_checks.py')"}, False),
    ],
)
def test_student_reports_omit_hidden_checks(checks, text, files, is_visible):
    write_files({"ada/a.py": POSITIVE} | files)
    Path(checks).write_text(text)
    run_grade("class/ada --gradescope results.json --json marks.json", checks=checks)
    run_grade("--update marks.json --feedback fb", checks=checks)
    for seen in map(Path.read_text, [Path("results.json"), Path("fb/ada.html")], ["utf-8"] * 2):
        assert ("-77" in seen) == ("a negative" in seen) == is_visible and "load()" not in seen
    assert json.loads(Path("results.json").read_bytes())["score"] == 1.5


def test_feedback_escapes_names_in_html_and_filenames():
    names = ["../../x", "<script>x</script>", "CON", "Ada", "ada!", "é" * 300]
    Path("list.csv").write_text(
        "name,id\n" + "".join(f"{n},{i}\n" for i, n in enumerate(names)), "utf-8"
    )
    write_files({"Ada.py": CORRECT})
    Path("class/Ada.py").rename("class/3.py")
    run_grade("--class class --roster list.csv --feedback fb")
    pages = {page.name.casefold(): page.read_text("utf-8") for page in Path("fb").iterdir()}
    assert len(pages) == len(names) and "con.html" not in pages
    assert "<script>x" not in "".join(pages.values())
