import pytest

BY_CLASS = """
import httpx
def what_happened(result):
    if isinstance(result, httpx.Response):
        return {2: "done", 4: "rejected", 5: "unknown"}[result.status_code // 100]
    certain = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
    return "not sent" if isinstance(result, certain) else "unknown"
"""
BY_NAME = """
def what_happened(result):
    status = getattr(result, "status_code", 500)
    if status < 500:
        return "done" if status < 300 else "rejected"
    return "not sent" if type(result).__name__.startswith(("Connect", "Pool")) else "unknown"
"""
BAD_URL_NOT_SENT = BY_CLASS.replace("certain = (", "certain = (httpx.UnsupportedProtocol, ")


@pytest.mark.parametrize("source", [BY_CLASS, BY_NAME, BAD_URL_NOT_SENT])
def test_what_happened_accepts_correct_answers(grade_source, source):
    assert grade_source("what_happened", source).passed


@pytest.mark.parametrize(
    ("old", "new", "expected_text"),
    [
        ('5: "unknown"', '5: "rejected"', "Ada was charged"),
        ("httpx.ConnectTimeout", "httpx.TimeoutException", "ReadTimeout"),
        (
            "httpx.ConnectError",
            "httpx.NetworkError",
            "you returned 'not sent', but the outcome is 'unknown'",
        ),
        (", httpx.PoolTimeout", "", "PoolTimeout"),
        (
            "certain = (",
            "certain = (httpx.RemoteProtocolError, httpx.ReadError, ",
            "a crash before",
        ),
        ("certain = (", "certain = (httpx.TooManyRedirects, ", "TooManyRedirects"),
        (
            "isinstance(result, certain)",
            "isinstance(result, certain) or 'Connection reset' in str(result)",
            "you returned 'not sent'",
        ),
        ("code // 100]", "code // 100 + (result.status_code == 408)]", "status 408"),
        ("code // 100]", "code // 100 - (result.status_code == 501)]", "status 501"),
    ],
)
def test_what_happened_rejects_wrong_answer_with_reason(grade_source, old, new, expected_text):
    verdict = grade_source("what_happened", BY_CLASS.replace(old, new))
    assert verdict.status == "failed" and expected_text in verdict.message


@pytest.mark.parametrize(
    ("plan", "expected_text"),
    [
        ("crash at shop reply POST /charges #2", None),
        ("refuse at shop POST /charges; delay at shop POST /charges #3", None),
        ("drop-response at shop POST /charges #1", "Ada is charged twice"),
        ("drop-request at shop POST /charges #2", "Grace once"),
        ("duplicate at shop POST /charges #2", "retry loop"),
        ("drop-response at shop POST /charge #2", "shop POST /charges #2"),
        ("lose the reply", "FAULT at WHO WHAT"),
    ],
)
def test_double_charge_plan_is_graded_by_resulting_charges(grade_source, plan, expected_text):
    verdict = grade_source("double_charge_plan", f"double_charge_plan = {plan!r}")
    if expected_text is None:
        assert verdict.passed
    else:
        assert not verdict.passed
        assert expected_text in verdict.message
