import re
import zipfile

import pytest

from retrylab.grading.submissions.archives import unpack_zip
from retrylab.grading.submissions.class_directory import AmbiguousInputError, SubmissionIdentifier
from retrylab.grading.submissions.notebook import UnreadableFileError
from retrylab.grading.submissions.submission_files import collect_files

NOTEBOOKS = ["03_retries", "04_keys"]
EXPORTS = {
    "canvas": (
        ["ada_101_9001_a.ipynb", "ada_LATE_101_9002_b.ipynb", "ada_102_9003_a.ipynb"],
        {"ada_101": 2, "ada_102": 1},
    ),
    "canvas, where an upload's number looks like a date": (
        ["ada_1101_20260102_a.ipynb", "ada_1101_20260103_b.py", "eve_1102_20260199_a.ipynb"],
        {"ada_1101": 2, "eve_1102": 1},
    ),
    "moodle": (
        [
            "Ada L_7_assignsubmission_file_a.ipynb",
            "Ada L_7_assignsubmission_file_b.py",
            "Grace_8_assignsubmission_file_/a.ipynb",
        ],
        {"Ada L_7": 2, "Grace_8": 1},
    ),
    "blackboard": (
        [
            "Lab 1_ada1_attempt_2026-01-02-10-00-00_a.ipynb",
            "Lab 1_ada1_attempt_2026-01-02-10-00-00_b.ipynb",
            "Lab 1_ada1_attempt_2026-01-02-10-00-00.txt",
            "Lab 1_grace2_attempt_2026-01-02-10-00-00_a.pdf",
        ],
        {"ada1": 2, "grace2": 0},
    ),
    "brightspace": (
        ["11-5 - Ada - Jan 2, 2026 1000 AM - a.ipynb", "11-5 - Ada - Jan 3, 2026 900 AM - b.py"],
        {"11 - Ada": 2},
    ),
    "the course's names": (
        ["ada_03_retries.ipynb", "ada_04_keys (1).ipynb", "04_keys-grace.ipynb"],
        {"ada": 2, "grace": 1},
    ),
    "numeric ids": (
        ["s1001_hw3.ipynb", "s1001_hw4.ipynb", "s1002_hw3.ipynb"],
        {"s1001": 2, "s1002": 1},
    ),
    "a course's number is no id": (
        ["cs1010_ada.py", "cs1010_grace.py", "cs1020_eve.py"],
        {"cs1010_ada": 1, "cs1010_grace": 1, "cs1020_eve": 1},
    ),
    "a date is no id": (
        ["ada_20260102.ipynb", "grace_20260102.ipynb"],
        {"ada_20260102": 1, "grace_20260102": 1},
    ),
    "one child each": (
        ["student_01.ipynb", "student_02.py", "Zoe\u0308/a.ipynb", "Zoe\u0308/deep/b.py"],
        {"student_01": 1, "student_02": 1, "Zoë": 2},
    ),
    "canvas, anonymous and without files": (
        [
            "anon_aB3xK_9001_a.ipynb",
            "anon_aB3xK_9003_a-1.ipynb",
            "LATE_anon_12345_9002_a.ipynb",
            "ada_101_text.html",
            "o_neil_LATE_102_link.html",
        ],
        {"anon_aB3xK": 2, "anon_12345": 1, "ada_101": 0, "o_neil_102": 0},
    ),
    "underscores in usernames and in the title": (
        [
            f"Seat_booking_1_{user}_attempt_2026-01-02-10-00-00_a.ipynb"
            for user in ("a_smith", "j_smith", "smith")
        ],
        {"a_smith": 1, "j_smith": 1, "smith": 1},
    ),
    "usernames that begin alike": (
        [f"HW 1_a_{user}_attempt_2026-01-02-10-00-00_a.ipynb" for user in ("smith", "jones")],
        {"a_smith": 1, "a_jones": 1},
    ),
    "a year in every name": (
        ["lab_4_2026_ada.ipynb", "lab_4_2026_grace.ipynb", "eve_4_2026_lab.ipynb"],
        {"lab_4_2026_ada": 1, "lab_4_2026_grace": 1, "eve_4_2026_lab": 1},
    ),
    "a course and a section in every name": (
        ["cs_101_5000_ada.ipynb", "cs_101_5000_grace.ipynb"],
        {"cs_101_5000_ada": 1, "cs_101_5000_grace": 1},
    ),
    "words on both sides of the course's name": (
        ["cs1_04_keys_ada.ipynb", "cs1_04_keys_ada_v2.ipynb", "cs1_04_keys_grace.ipynb"],
        {"cs1_ada": 2, "cs1_grace": 1},
    ),
    "a PDF among plain names": (["ada.ipynb", "grace.pdf"], {"ada": 1, "grace": 0}),
    "clutter": (
        [
            "ada.ipynb",
            "Copy of ada.ipynb",
            "ada (1).ipynb",
            "._ada.ipynb",
            "__MACOSX/ada.ipynb",
            ".ipynb_checkpoints/ada-checkpoint.ipynb",
        ],
        {"ada": 2, "ada (1)": 1},
    ),
}


def create_files(directory_name, names):
    for name in names:
        (directory_name / name).parent.mkdir(parents=True, exist_ok=True)
        (directory_name / name).touch()


@pytest.mark.parametrize(("names", "rows"), EXPORTS.values(), ids=EXPORTS)
def test_platform_download_produces_one_row_per_student(names, rows, tmp_path):
    create_files(tmp_path, names)
    students, strays = SubmissionIdentifier(NOTEBOOKS).list_class_submissions(tmp_path)
    assert {student.name: len(student.files) for student in students} == rows
    assert strays == []


def test_student_id_pattern_assigns_files_and_reports_unowned_files(tmp_path):
    create_files(tmp_path, ["one.ada.py", "two.ada.py", "one.grace.py", "roster.csv"])
    students, strays = SubmissionIdentifier(
        NOTEBOOKS, (), re.compile(r"\.(\w+)\.py")
    ).list_class_submissions(tmp_path)
    assert [(s.name, len(s.files)) for s in students] == [("ada", 2), ("grace", 1)]
    assert strays == ["roster.csv"]


def test_workspace_is_graded_on_exercises_only(tmp_path):
    others = ["notebooks/a.ipynb", "solutions/a.ipynb", "env/pyvenv.cfg", "env/lib/a.py"]
    create_files(tmp_path, ["exercises/a.ipynb", "exercises/.ipynb_checkpoints/a.ipynb", *others])
    assert collect_files(tmp_path).files == (tmp_path / "exercises/a.ipynb",)


@pytest.mark.parametrize(
    "names",
    [
        ["cs_101_5001_ada.ipynb", "cs_101_5002_grace.ipynb"],
        ["cs_101_5001_ada.ipynb", "cs_101_5002_grace.ipynb", "cs_102_5003_ada.py"],
        ["cs1010_ada.py", "cs1010_grace.py", "cs1020_ada.py"],
    ],
)
def test_ambiguous_filenames_do_not_merge_two_students(names, tmp_path):
    create_files(tmp_path, names)
    with pytest.raises(
        AmbiguousInputError, match="or to two different students. Pass --student-id"
    ):
        SubmissionIdentifier().list_class_submissions(tmp_path)
    students, _ = SubmissionIdentifier(pattern=re.compile(r"_([a-z]+)\.")).list_class_submissions(
        tmp_path
    )
    assert [student.name for student in students] == ["ada", "grace"]


@pytest.mark.parametrize(("prefix", "size"), [("retry_1", 2), ("cs_101", 2), ("cs_1010", 3)])
def test_assignment_number_is_not_treated_as_student_id(prefix, size, tmp_path):
    create_files(tmp_path, [f"{prefix}_{100234 + n}_work.ipynb" for n in range(size)])
    with pytest.raises(AmbiguousInputError, match="or to two different students"):
        SubmissionIdentifier().list_class_submissions(tmp_path)


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (["all/ada/work.py"], ["ada"]),
        (["ada/work.ipynb", "ada/data/a.txt"], ["ada"]),
        (["all/01.ipynb", "all/02.ipynb"], ["01", "02"]),
        (["all/ada/a.py", "all/bob/a.py", "all/homework.ipynb"], ["ada", "bob", "homework"]),
    ],
)
def test_zip_wrapper_directory_is_distinguished_from_student_directory(names, rows, tmp_path):
    create_files(tmp_path, names)
    students, _ = SubmissionIdentifier().list_class_submissions(
        SubmissionIdentifier().find_root(tmp_path, zipped=True)
    )
    assert [student.name for student in students] == rows


def test_blackboard_receipt_determines_username(tmp_path):
    receipt = tmp_path / "Big_van_der_berg_attempt_2026-01-02-10-00-00.txt"
    receipt.write_text("Name: Jo Berg (der_berg)\r\nAssignment: Big_van\r\n")
    [student], _ = SubmissionIdentifier().list_class_submissions(tmp_path)
    assert (student.name, student.row.student.name) == ("der_berg", "Jo Berg")


def test_gradescope_metadata_identifies_groups_and_duplicate_names(tmp_path):
    create_files(tmp_path, [f"export/submission_{n}/a.ipynb" for n in (1, 2, 3)])
    (tmp_path / "export/submission_metadata.yml").write_text(
        "---\nsubmission_1:\n  :submitters:\n  - :name: Jo\n    :email: a@x.edu\n"
        "  - :name: No\n    :sid:\n  :created_at: 2026-01-02 10:00:00.0 Z\n...\n"
        "submission_2:\n  :submitters:\n  - :name: Jo\n    :email: b@x.edu\n"
    )
    students, strays = SubmissionIdentifier().list_class_submissions(
        SubmissionIdentifier().find_root(tmp_path)
    )
    assert [(student.name, student.path.name[-1]) for student in students] == [
        ("Jo (a@x.edu)", "1"),
        ("Jo (b@x.edu)", "2"),
        ("No", "1"),
        ("submission_3", "3"),
    ]
    assert strays == []


@pytest.mark.parametrize(
    ("name", "megabytes", "method", "cause"),
    [
        ("../ada.py", 0, zipfile.ZIP_DEFLATED, "outside the extraction directory"),
        ("a\\..\\..\\ada.py", 0, zipfile.ZIP_DEFLATED, "outside the extraction directory"),
        ("/ada.py", 0, zipfile.ZIP_DEFLATED, "outside the extraction directory"),
        ("C:/ada.py", 0, zipfile.ZIP_DEFLATED, "outside the extraction directory"),
        ("ada.py", 0, zipfile.ZIP_BZIP2, "must use deflate compression"),
        ("ada.py", 101, zipfile.ZIP_DEFLATED, "would unpack to 101 MB"),
    ],
)
def test_unsafe_zip_is_rejected_before_unpacking(name, megabytes, method, cause, tmp_path):
    with zipfile.ZipFile(tmp_path / "class.zip", "w", method) as archive:
        archive.writestr("first.py", "")
        with archive.open(name, "w") as member:
            for _ in range(megabytes):
                member.write(bytes(10**6))
    with pytest.raises(UnreadableFileError, match=cause):
        unpack_zip(tmp_path / "class.zip", tmp_path / "in/here")
    assert [path.name for path in tmp_path.iterdir()] == ["class.zip"]


def test_zip_member_without_filename_creates_no_file_outside_directory(tmp_path):
    with zipfile.ZipFile(tmp_path / "class.zip", "w") as archive:
        archive.writestr(".", "")
        archive.writestr("ada.py", "")
    unpack_zip(tmp_path / "class.zip", tmp_path / "class")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["ada.py", "class", "class.zip"]


def test_each_zip_member_is_unpacked_whatever_the_file_system_allows(tmp_path):
    names_by_student = [
        ["ada/work.py", "ada/Work.py", "ada/Data/a.py", "ada/data/a.py", "ada/DATA"],
        ["Ada/work.py", "Ada/why?.py", "Ada/why*.py", "Ada/notes: 1.py", "Ada/aux.py", "Ada/nul"],
        ["ada./\u00e9.py", "ada./e\u0301.py"],
    ]
    with zipfile.ZipFile(tmp_path / "class.zip", "w") as archive:
        for name in sum(names_by_student, []):
            archive.writestr(name, name)
    unpack_zip(tmp_path / "class.zip", tmp_path / "class")
    contents_by_student = [
        sorted(path.read_text("utf-8") for path in directory.rglob("*") if path.is_file())
        for directory in (tmp_path / "class").iterdir()
    ]
    assert sorted(contents_by_student) == sorted(map(sorted, names_by_student))
