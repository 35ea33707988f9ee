import sys
import textwrap

import pytest


@pytest.fixture
def project_writer(tmp_path, monkeypatch):
    """Provide a function that writes `{path: source}` into a temporary working directory and
    returns it.

    Modules imported from that directory are removed from `sys.modules` after the test.
    """
    monkeypatch.chdir(tmp_path)
    initial_modules = set(sys.modules)

    def write_files(files):
        for relative_path, source in files.items():
            path = tmp_path / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(source), encoding="utf-8")
        return tmp_path

    yield write_files
    for name in set(sys.modules) - initial_modules:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__spec__")):
            del sys.modules[name]
