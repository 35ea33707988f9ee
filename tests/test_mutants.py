"""Tests of `make mutants`, on a solution that is small enough to run quickly."""

import json
import subprocess
import sys
from pathlib import Path

SOLUTION = """
import hashlib

def pick_instance(session, instances, unmarked=1):
    ### BEGIN SOLUTION
    spare = 1  # never read
    return max(instances, key=lambda name: hashlib.md5(f"{session} {name}".encode()).digest())
    ### END SOLUTION
"""
UNUSED = ["spare = [-1-]{+None+}", "spare = [-1-]{+2+}"]


def test_mutants_fails_on_unrecorded_survivor_and_stale_record(tmp_path, require_dependency):
    require_dependency(module="mutmut")
    records = tmp_path / "tests/course/mutants/lesson02.toml"
    records.parent.mkdir(parents=True)
    (tmp_path / "solutions").mkdir()
    notebook = {"cells": [{"cell_type": "code", "source": SOLUTION}]}
    (tmp_path / "solutions/02_stateless_stateful.ipynb").write_text(json.dumps(notebook))

    def run_mutants(*arguments, recorded):
        records.write_text(f"[[pick_instance]]\nreason = 'Never read.'\nchanges = {recorded}")
        call = f"mutants.main({['02', *arguments]}, mutants.Path({str(tmp_path)!r}))"
        command = [sys.executable, "-c", f"import mutants; raise SystemExit({call})"]
        scripts = Path(__file__).parent.parent / "scripts"
        process = subprocess.run(command, cwd=scripts, capture_output=True, text=True)
        return process.returncode, process.stdout + process.stderr

    killed = 'return max([-instances-]{+None+}, key=lambda name: hashlib.md5(f"{session} {name}"'
    killed += ".encode()).digest())"
    code, output = run_mutants(recorded=[UNUSED[0], killed, "gone = [-1-]{+2+}"])
    assert code == 1
    assert f"1 equivalent, 1 surviving\n    '{UNUSED[1]}',\n" in output
    assert f"stale record, killed: {killed}" in output
    assert "stale record, no such mutant: gone" in output

    code, output = run_mutants("--resume", recorded=UNUSED)
    assert (code, output) == (
        0,
        "pick_instance: 6 killed (0 out of time), 2 equivalent, 0 surviving\n",
    )
