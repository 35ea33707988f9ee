"""Open a workspace in JupyterLab, without modifying the user's Jupyter configuration."""

from __future__ import annotations

import logging
import os
import shlex
import sysconfig
from pathlib import Path

from retrylab.core.patching.iri_parser import import_jsonschema
from retrylab.course import LESSONS

__all__ = ["FIRST_LESSON", "build_lab_arguments", "build_lab_environment", "launch_lab"]

FIRST_LESSON = f"notebooks/{LESSONS[0].notebook}.ipynb"


def launch_lab(directory: Path) -> None:
    """Serve `directory` with JupyterLab on the loopback interface until interrupted."""
    os.chdir(directory)
    os.environ.update(build_lab_environment())
    # Jupyter's signal handler logs a message and then stops the server. If the signal interrupts
    # another log write, the reentrant write fails, and reporting the error aborts the handler.
    logging.raiseExceptions = False

    import_jsonschema()
    from jupyterlab.labapp import LabApp

    LabApp.launch_instance(argv=build_lab_arguments(Path()))  # type: ignore[no-untyped-call]


def build_lab_arguments(root_directory: Path) -> list[str]:
    """Return JupyterLab's arguments to serve `root_directory`, with update checks disabled."""
    arguments = [
        "--ServerApp.ip=127.0.0.1",
        f"--ServerApp.root_dir={root_directory}",
        "--ServerApp.allow_root=True",  # A container often has no other user.
        "--ServerApp.contents_manager_class=retrylab.workspace.server.CourseContents",
        "--ServerApp.kernel_spec_manager_class=retrylab.workspace.server.CourseKernels",
        f"--LabApp.default_url=/lab/tree/{FIRST_LESSON}",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    if os.name != "nt":
        # Without a TTY, JupyterLab starts login shells, and /etc/profile may reset PATH.
        shell = shlex.quote(os.environ.get("SHELL") or "sh")
        arguments.append(f"--ServerApp.terminado_settings=shell_command={shell}")
    return arguments


def build_lab_environment() -> dict[str, str]:
    """Return the environment variables to override for the JupyterLab process."""
    path_prefixes = {
        # Lets JupyterLab's terminals find `retrylab` without an activated virtual environment.
        "PATH": sysconfig.get_path("scripts"),
        "JUPYTER_CONFIG_PATH": str(Path(__file__).resolve().parent / "jupyter"),
    }
    return {
        name: os.pathsep.join(filter(None, [prefix, os.environ.get(name)]))
        for name, prefix in path_prefixes.items()
    }
