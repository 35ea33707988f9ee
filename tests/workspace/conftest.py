import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest


class VirtualEnvironment:
    """A venv without retrylab. It reuses this environment's packages, so it needs no network."""

    def __init__(self, directory):
        venv.create(directory, symlinks=os.name != "nt")
        paths = sysconfig.get_paths("venv", vars={"base": directory, "platbase": directory})
        Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        flags = ("NO_INDEX", "NO_DEPS", "IGNORE_INSTALLED", "NO_COMPILE")
        self.environment = os.environ | {f"PIP_{flag}": "1" for flag in flags}
        self.environment["PATH"] = paths["scripts"] + os.pathsep + os.environ["PATH"]
        self.environment["GITHUB_STEP_SUMMARY"] = str(directory / "summary.md")
        self.environment.pop("PYTHONPATH", None)
        self.directory, self.scripts = directory, paths["scripts"]

    def run_program(self, program, *arguments, cwd=None, expected_exit_code=0):
        result = subprocess.run(
            [shutil.which(program, path=self.scripts) or program, *arguments],
            cwd=cwd or self.directory,
            env=self.environment,
            capture_output=True,
            text=True,
            errors="replace",
        )
        assert result.returncode == expected_exit_code, result.stdout + result.stderr
        return result.stdout + result.stderr


@pytest.fixture(scope="session")
def venv_factory():
    return VirtualEnvironment
