"""Property tests that commands and edits preserve students, overrides, excusals and comments."""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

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
    run_grade,
    write_files,
    write_rows,
)

IDS = {"ada": 1, "bob": 2, "sid": 3, "zoe": 4}
LABELS = {name: f"{name} ({student_id})" for name, student_id in IDS.items()}
SCORES = {CORRECT: "4", POSITIVE: "1.5", INCORRECT: "0"}
NOTHING = "nothing handed in"
GRADE_CLASS = f"{FIRST_RUN} --roster book.csv --export export.csv --jobs 1"

students = st.sampled_from(sorted(IDS))
answers = st.sampled_from(sorted(SCORES))
edits = st.one_of(
    st.tuples(students, st.just("override"), st.sampled_from(["0", "2.5", "3", "EX", "none"])),
    st.tuples(
        students, st.just("comment"), st.sampled_from(["Good", 'a\\", b;\nc', "Zoë", "none"])
    ),
    st.tuples(students, st.just("room"), st.sampled_from(["B2", "none", "-1"])),
)


class GradebookMachine(RuleBasedStateMachine):
    """A state machine that compares the gradebook files with a model of submissions and edits."""

    def __init__(self):
        super().__init__()
        self.resources = contextlib.ExitStack()
        directory = self.resources.enter_context(tempfile.TemporaryDirectory())
        self.resources.enter_context(contextlib.chdir(directory))
        self.resources.enter_context(patch.dict(os.environ, GITHUB_STEP_SUMMARY=""))
        Path("twice_checks.py").write_text(CHECKS)
        lines = ["Student,ID,Section,hw1 (5)", "Points Possible,,,8"]
        lines += [f"{name},{student_id},A," for name, student_id in IDS.items()]
        Path("book.csv").write_text("\n".join(lines))
        self.upload_id = 9000
        self.scores = dict.fromkeys(IDS, NOTHING)
        self.class_scores = {}
        self.inputs = {name: {"override": "", "comment": "", "room": ""} for name in IDS}
        self.added_rows = []
        self.old_worksheets = []
        self.has_unread_edits = False

    def teardown(self):
        self.resources.close()

    def submit_answer(self, name, answer, directory):
        self.upload_id += 1
        filename = f"{name}_{IDS[name]}_{self.upload_id}_a.py"
        write_files({filename: answer}, directory)
        return f"{directory}/{filename}"

    def run_command(self, command, codes=(0, 1)):
        run_grade(command, codes=codes)
        self.has_unread_edits = False
        self.old_worksheets.append(Path("marks.csv").read_bytes())

    def grade_late_submission(self, name, answer):
        path = self.submit_answer(name, answer, "late")
        self.run_command(f"{path} --update marks.json")
        self.scores[name] = SCORES[answer]

    @initialize(
        answers=st.lists(answers, min_size=3, max_size=3),
        is_interrupted=st.booleans(),
        checkpoint_seconds=st.sampled_from([0, 5]),
    )
    def grade_initial_class(self, answers, is_interrupted, checkpoint_seconds):
        self.resources.enter_context(
            patch("retrylab.cli.progress._CHECKPOINT_SECONDS", checkpoint_seconds)
        )
        for name, answer in zip(IDS, answers, strict=False):
            self.submit_answer(name, answer, "class")
            self.class_scores[name] = SCORES[answer]
            self.scores[name] = NOT_GRADED
        if is_interrupted:
            self.interrupt_regrade(1)
        else:
            self.regrade_class(GRADE_CLASS)
        for name in IDS:
            self.edit_worksheet((name, "override", "1"))
            self.edit_worksheet((name, "comment", "First"))
        self.edit_worksheet(("ada", "override", "none"))

    def record_class_scores(self, count):
        for name in list(self.class_scores)[:count]:
            if self.scores[name] == NOT_GRADED:  # Late work is never replaced by the class's.
                self.scores[name] = self.class_scores[name]

    @rule(command=st.sampled_from([GRADE_CLASS, f"--class class {UPDATE}"]))
    def regrade_class(self, command):
        if command == GRADE_CLASS and self.scores["zoe"] != NOTHING:
            assert "would drop zoe" in run_grade(command, codes=[2])
            return
        self.run_command(command)
        self.record_class_scores(3)

    @rule(verdict_count=st.integers(1, 2))
    def interrupt_regrade(self, verdict_count):
        command = f"--class class {UPDATE} --jobs 1" if Path("marks.json").exists() else GRADE_CLASS
        with call_during_grading(raise_interrupt, verdict_count):
            self.run_command(command, codes=[130])
        self.record_class_scores(verdict_count)

    @rule(edit=edits)
    def edit_worksheet(self, edit):
        name, heading, value = edit
        edit_row(LABELS[name], **{heading: value})
        self.inputs[name][heading] = "" if value == "none" and heading != "room" else value
        self.has_unread_edits = True

    @rule(label=st.sampled_from(["Total", "# checked", ""]))
    def add_row(self, label):
        if label not in self.added_rows:
            write_rows([*read_rows(), {"student": label, "score": "7"}])
            self.added_rows.append(label)
            self.has_unread_edits = True

    @rule(name=students, answer=answers)
    def update_submission(self, name, answer):
        self.grade_late_submission(name, answer)

    @rule(edit=edits)
    def edit_during_regrade(self, edit):
        with call_during_grading(lambda: self.edit_worksheet(edit), 2):
            self.regrade_class(f"--class class {UPDATE} --jobs 1")

    @rule(name=students, answer=answers)
    def update_during_regrade(self, name, answer):
        with call_during_grading(lambda: self.grade_late_submission(name, answer), 2):
            self.regrade_class(f"--class class {UPDATE} --jobs 1")

    @rule(name=students, answer=answers, comment=st.sampled_from(["", "From the shard"]))
    def merge_shard(self, name, answer, comment):
        shard = f"shard{self.upload_id}"
        self.submit_answer(name, answer, shard)
        run_grade(f"--class {shard} --roster book.csv --json {shard}.json --csv {shard}.csv")
        self.run_command(UPDATE)
        [stored] = [row for row in self.read_record() if row["name"] == LABELS[name]]
        if comment and not stored["comment"] and "comment" not in stored.get("withdrawn", []):
            edit_row(LABELS[name], path=f"{shard}.csv", comment=comment)
            self.inputs[name]["comment"] = comment
        self.run_command(f"{shard}.json {UPDATE}")
        self.scores[name] = SCORES[answer]

    @rule(data=st.data(), edit=edits)
    def restore_old_worksheet(self, data, edit):
        self.edit_worksheet(edit)
        self.run_command(UPDATE)
        index = data.draw(st.integers(0, len(self.old_worksheets) - 1))
        Path("marks.csv").write_bytes(self.old_worksheets[index])
        self.run_command(UPDATE)

    @rule()
    def regrade_without_worksheet(self):
        self.run_command(UPDATE)
        Path("marks.csv").unlink()
        self.regrade_class(f"--class class {UPDATE}")

    @rule()
    def export_grades(self):
        self.run_command("--update marks.json --export export.csv")
        expected = {}
        for name, student_id in IDS.items():
            score = self.inputs[name]["override"] or self.scores[name]
            if score not in (NOTHING, NOT_GRADED):
                expected[str(student_id)] = score if score == "EX" else f"{2 * float(score):g}"
        assert {row["ID"]: row["hw1 (5)"] for row in read_rows("export.csv")[1:]} == expected

    def read_record(self):
        record = json.loads(Path("marks.json").read_bytes())
        return record["submissions"] + record.get("pending", [])

    @invariant()
    def check_files_match_model(self):
        if self.has_unread_edits:
            return
        worksheet = {row["student"]: row for row in read_rows()}
        record = {row["name"]: row for row in self.read_record()}
        assert sorted(worksheet) == sorted([*LABELS.values(), *self.added_rows])
        assert sorted(record) == sorted(LABELS.values())
        for name, inputs in self.inputs.items():
            row, stored = worksheet[LABELS[name]], record[LABELS[name]]
            assert {heading: row.get(heading, "") for heading in inputs} == inputs
            assert row["score"] == (
                inputs["override"].replace("EX", "excused") or self.scores[name]
            )
            assert stored["comment"] == inputs["comment"]
            assert stored.get("excused", False) == (inputs["override"] == "EX")
            assert (stored["override"] is None) == (inputs["override"] in ("", "EX"))


TestGradebook = GradebookMachine.TestCase
TestGradebook.settings = settings(
    max_examples=5,
    stateful_step_count=15,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
