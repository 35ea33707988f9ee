from dataclasses import replace

from retrylab.grading.reports.mistakes import find_common_mistakes
from retrylab.grading.results import Results, Submission, Verdict


def build_failure(message="Wrong.", case="a lost reply", clause="", **fields):
    clauses = (("It returns.", "held"), (clause, "broken")) if clause else ()
    return Verdict("charge", "04", "failed", 2, message, case=case, clauses=clauses, **fields)


def find_mistakes(*verdicts):
    return find_common_mistakes(Results(tuple(Submission("", "", (v,)) for v in verdicts)))


def list_bars(*verdicts):
    return [(mistake.title, mistake.student_count) for mistake in find_mistakes(*verdicts)]


def test_failures_of_one_case_are_grouped_regardless_of_message():
    rare = [build_failure(case="an outage")] * 2
    common = [build_failure(message) for message in ("KeyError", "Twice.", "No key.", "None")]
    assert list_bars(*rare, *common) == [("a lost reply", 4), ("an outage", 2)]


def test_clause_groups_its_cases_and_counts_each_student_once():
    first, second = (build_failure(case=case, clause="Once.") for case in ("first", "second"))
    [mistake] = find_mistakes(replace(first, case_failures=(first, second)), second)
    assert (mistake.title, mistake.student_count) == ("Once.", 2)
    cases = [(case.title, list(case.verdict_by_index)) for case in mistake.cases]
    assert cases == [("second", [0, 1]), ("first", [0])]


def test_ungraded_answers_do_not_count_as_failing_a_case():
    statuses = ("failed", "timeout", "error", "passed", "not_attempted")
    verdicts = [replace(build_failure(), status=status) for status in statuses]
    assert list_bars(*verdicts) == [("a lost reply", 1), ("Ran out of time", 1)]


def test_typical_example_has_most_frequent_message_and_a_diagram():
    [mistake] = find_mistakes(
        build_failure("It gave up after 3 s.", steps="{}"),
        build_failure("charge (ada (1).ipynb, cell 2, line 4) sent the key 'a1' 2 times."),
        build_failure("charge (grace.py, line 9) sent the key 'zz' 13 times.", steps="{}"),
    )
    assert mistake.cases[0].find_most_frequent_index() == 2
