"""The version check and telemetry opt-out that lessons 14 and 15 run before their imports."""

from __future__ import annotations

import os
import re
from importlib import metadata

from retrylab.core.patching.iri_parser import import_jsonschema

__all__ = ["INSTALL_COMMAND", "MissingExtra", "require_frameworks", "disable_telemetry"]

_REQUIREMENTS = (
    "agno[os]~=3.1.10",
    "langgraph~=1.3.6",
    "mcp~=2.4.1",
    "openai~=3.76",
    "sqlalchemy~=2.0",
)
INSTALL_COMMAND = "%pip install " + " ".join(f'"{requirement}"' for requirement in _REQUIREMENTS)
"""Lists the packages instead of the extra, so that it works however retrylab was installed."""

_TELEMETRY_VARIABLES = (
    "AGNO_TELEMETRY",
    "LANGCHAIN_TRACING",
    "LANGCHAIN_TRACING_V2",
    "LANGSMITH_TRACING",
    "LANGSMITH_TRACING_V2",
)

_reported_problems: set[str] = set()
"""The problems that `require_frameworks` has reported in this process."""


class MissingExtra(Exception):
    """A package of the frameworks extra is missing or has an untested version."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows instead of a traceback."""
        return str(self).splitlines()


def disable_telemetry() -> None:
    os.environ.update(dict.fromkeys(_TELEMETRY_VARIABLES, "false"))


def require_frameworks() -> None:
    """Disable telemetry, and raise `MissingExtra` unless tested versions are installed.

    It is also raised if they were installed after an earlier call failed, because the installation
    may have replaced modules that this process has already imported.
    """
    disable_telemetry()
    problems = list(filter(None, map(_check_requirement, _REQUIREMENTS)))
    _reported_problems.update(problems)
    if problems:
        raise MissingExtra(
            f"This lesson needs the frameworks extra: {'; '.join(problems)}.\n"
            f"Run this line in a new cell, then restart the kernel:\n\n{INSTALL_COMMAND}"
        )
    if _reported_problems:
        raise MissingExtra(
            "The frameworks extra was installed after this kernel started, so restart the kernel: "
            "choose Kernel ▸ Restart Kernel and Run All Cells."
        )
    import_jsonschema()  # The MCP client imports it to validate its first tool result.


def _check_requirement(requirement: str) -> str | None:
    """Return an error message if the `~=` `requirement` is not satisfied, else None."""
    package, _, bound = requirement.partition("~=")
    name = package.partition("[")[0]
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return f"{name} is not installed"
    installed, minimum = _parse_version(version), _parse_version(bound)
    if installed >= minimum and installed[: len(minimum) - 1] == minimum[:-1]:
        return None
    return f"{name} {version} is not a tested version"


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
