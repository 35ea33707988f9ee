import json
import os
import shlex
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from retrylab.course.kit import frameworks
from retrylab.course.kit.frameworks import INSTALL_COMMAND, MissingExtra, require_frameworks

from .sources import replace_in_source

ROOT = Path(__file__).parents[2]

CONNECTS_EACH_TIME = """
import asyncio, time, uuid
from mcp import MCPError
async def mcp_charge_once(connect, customer, cents):
    key = str(uuid.uuid4())
    deadline = time.monotonic() + 40
    while time.monotonic() < deadline:
        result = None
        try:
            async with connect() as client:
                meta = {"com.example/idempotency-key": key}
                order = {"customer": customer, "cents": cents}
                result = await client.call_tool("charge", order, meta=meta)
        except* MCPError:
            pass
        if result and not result.is_error:
            return result.content[0].text
        if result and "declined" in result.content[0].text:
            raise ValueError("declined")
        await asyncio.sleep(4)
    raise TimeoutError("unknown")
"""

REUSES_SESSION = """
import asyncio, secrets
from mcp import MCPError
from mcp.shared.exceptions import SessionNotFoundError
async def mcp_charge_once(connect, customer, cents):
    meta = {"com.example/idempotency-key": secrets.token_hex()}
    order = {"customer": customer, "cents": cents}
    for _ in range(3):
        try:
            async with connect() as client:
                for wait in (1, 4, 8):
                    try:
                        result = await client.call_tool("charge", order, meta=meta)
                    except SessionNotFoundError:
                        break
                    except MCPError:
                        pass
                    else:
                        if not result.is_error:
                            return result.structured_content["result"]
                        if "in progress" not in result.content[0].text:
                            raise RuntimeError(result.content[0].text)
                    await asyncio.sleep(wait)
        except ExceptionGroup as group:
            if not group.subgroup(MCPError):
                raise
            await asyncio.sleep(11)
    raise RuntimeError("unknown")
"""


def mutate_answer(old, new):
    return replace_in_source(CONNECTS_EACH_TIME, old, new)


WRONG_ANSWERS = {
    "does nothing": (
        "async def mcp_charge_once(c, n, p):\n    return 'ch_1'",
        "No charge was made",
    ),
    "always raises": ("async def mcp_charge_once(c, n, p):\n    raise OSError", "never ran"),
    "no key": (mutate_answer(", meta=meta", ""), "no call carried the key"),
    "a key per attempt": (
        mutate_answer(": key}", ": str(uuid.uuid4())}"),
        "call 2 carried a new key",
    ),
    "a key from the content": (
        mutate_answer("str(uuid.uuid4())", "f'{customer}{cents}'"),
        "Purchase 2",
    ),
    "a counter for a key": (
        "import itertools\nn = itertools.count(1)\n" + mutate_answer("uuid.uuid4()", "next(n)"),
        "Purchase 3",
    ),
    "the clock for a key": (
        mutate_answer("uuid.uuid4()", "time.time_ns() // 10**6"),
        "one millisecond",
    ),
    "a key with the date": (
        mutate_answer(": key}", ": key + str(time.time() // 86400)}"),
        "a new key",
    ),
    "a count that outlasts timeouts": (
        mutate_answer("while time.monotonic() < deadline", "for _ in range(70)"),
        "still running after 5 min",
    ),
    "no retry": (mutate_answer("            pass", "            raise"), "gave up too soon"),
    "is_error is not read": (mutate_answer(" and not result.is_error", ""), "as if it were an id"),
    "every tool error is final": (
        mutate_answer('"declined" in result.content[0].text', "1"),
        "wait, and retry",
    ),
    "retries a declined card": (
        mutate_answer('"declined" in', '"nothing" in'),
        "raise immediately",
    ),
    "gives up early": (mutate_answer("+ 40", "+ 18"), "at least 30 s"),
    "hides an outage": (
        mutate_answer('raise TimeoutError("unknown")', "return None"),
        "never recovered",
    ),
    "misses the ExceptionGroup": (mutate_answer("except* ", "except "), "`except* MCPError`"),
    "never connects again": (
        replace_in_source(REUSES_SESSION, "            break", "            raise").replace(
            "except ExceptionGroup", "except OSError"
        ),
        "call `connect()` again",
    ),
}


@pytest.mark.parametrize(
    "source", [CONNECTS_EACH_TIME, REUSES_SESSION], ids=["reconnects", "reuses session"]
)
def test_mcp_charge_once_check_accepts_correct_answers(source, grade_source, require_dependency):
    require_dependency(module="mcp")
    verdict = grade_source("mcp_charge_once", source)
    assert verdict.passed, verdict.message


@pytest.mark.parametrize("mistake", WRONG_ANSWERS)
def test_mcp_charge_once_check_rejects_incorrect_answer_with_reason(
    mistake, grade_source, require_dependency
):
    require_dependency(module="mcp")
    source, expected = WRONG_ANSWERS[mistake]
    verdict = grade_source("mcp_charge_once", source)
    assert verdict.status == "failed"
    assert expected in verdict.message


def test_install_command_matches_frameworks_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extra = project["optional-dependencies"]["frameworks"]
    assert shlex.split(INSTALL_COMMAND) == ["%pip", "install", *extra]


@pytest.mark.parametrize("name", ["14_mcp", "15_agent_frameworks"])
@pytest.mark.parametrize("directory", ["notebooks", "exercises"])
def test_notebook_calls_require_frameworks_in_first_code_cell(directory, name):
    cells = json.loads((ROOT / directory / f"{name}.ipynb").read_bytes())["cells"]
    first = next(cell for cell in cells if cell["cell_type"] == "code")
    assert "".join(first["source"]).split("\n")[1:] == ["", "require_frameworks()"]
    assert directory == "exercises" or INSTALL_COMMAND in "".join(cells[0]["source"])


@pytest.fixture
def installed_versions(monkeypatch):
    """Return a mutable map of each package to its oldest allowed version."""
    versions = {"agno": "3.1.10", "langgraph": "1.3.6", "mcp": "2.4.1"}
    versions |= {"openai": "3.76.0", "sqlalchemy": "2.0.0"}

    def get_version(name):
        if not versions[name]:
            raise metadata.PackageNotFoundError(name)
        return versions[name]

    monkeypatch.setattr(frameworks.metadata, "version", get_version)
    monkeypatch.setattr(frameworks, "_reported_problems", set())
    monkeypatch.setattr(os, "environ", {"AGNO_TELEMETRY": "true", "LANGSMITH_TRACING": "true"})
    return versions


@pytest.mark.parametrize(
    ("version", "problem"),
    [(None, "mcp is not installed"), ("2.4.0", "mcp 2.4.0 is not"), ("2.5.0", "mcp 2.5.0 is not")],
)
def test_require_frameworks_reports_unsupported_package_and_install_command(
    version, problem, installed_versions
):
    installed_versions["mcp"] = version
    with pytest.raises(MissingExtra, match=problem) as caught:
        require_frameworks()
    assert caught.value._render_traceback_()[-1] == INSTALL_COMMAND


def test_require_frameworks_requires_restart_after_installation(installed_versions):
    installed_versions["mcp"] = None
    with pytest.raises(MissingExtra, match="mcp is not installed"):
        require_frameworks()
    installed_versions["mcp"] = "2.4.1"
    for _ in range(2):
        with pytest.raises(MissingExtra, match="after this kernel started, so restart the kernel"):
            require_frameworks()


def test_require_frameworks_accepts_newer_patches_and_disables_telemetry(installed_versions):
    installed_versions.update(mcp="2.4.12", openai="3.100.0")
    require_frameworks()
    assert os.environ["AGNO_TELEMETRY"] == os.environ["LANGSMITH_TRACING_V2"] == "false"


def test_lesson_packages_import_no_framework():
    code = (
        "import sys, retrylab.course.lesson14, retrylab.course.lesson15\n"
        "sys.exit(bool({'mcp', 'langgraph', 'agno'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
