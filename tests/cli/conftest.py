from pathlib import Path

import pytest

from .classroom import CHECKS, CORRECT, FIRST_RUN, INCORRECT, run_grade, write_files


@pytest.fixture
def course_directory(tmp_path, monkeypatch):
    """Change to a temporary directory that contains only the instructor's checks file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    Path("twice_checks.py").write_text(CHECKS)


@pytest.fixture
def graded_class(course_directory):
    """Grade three students, and return the contents of the record and the worksheet."""
    write_files(
        {"ada_1_9001_a.py": CORRECT, "bob_2_9002_a.py": INCORRECT, "bob_3_9003_a.py": INCORRECT}
    )
    write_files({"bob_LATE_2_9009_b.py": CORRECT}, "late")
    run_grade(FIRST_RUN)
    return {path: path.read_bytes() for path in map(Path, ["marks.json", "marks.csv"])}
