"""Tests of JupyterLab as `make lab` starts it: no activated environment and no TTY."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import tomllib
import zipfile
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import websocket
from jupyter_client.session import Session

from retrylab.course.progress import progress

ROOT = Path(__file__).parents[2]
START_PAGE = "/api/contents/notebooks/00_start.ipynb"
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"][
    "optional-dependencies"
]


def read_source_text(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".ipynb":
        return text
    return "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"])


def find_install_commands(*patterns):
    texts = (read_source_text(path) for pattern in patterns for path in ROOT.glob(pattern))
    return {
        m.strip() for text in texts for m in re.findall(r"[^\s`']*pip3? install [^`'\n]+", text)
    }


def collect_install_commands():
    """Return the install commands in notebooks, docs and missing-extra error messages."""
    from retrylab.agents.embeddings import Embedder, Unavailable
    from retrylab.course.kit.frameworks import INSTALL_COMMAND

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Unavailable) as missing:
        patch.setitem(sys.modules, "onnxruntime", None)
        Embedder()
    pages = find_install_commands("notebooks/**/*.ipynb", "exercises/*.ipynb")
    # Skip the commands in the docs that set up a new environment.
    docs = find_install_commands("README.md", "docs/*.md")
    extras = {line for line in docs if re.match(r"%|!|pip.*\[", line)}
    return sorted({*pages, *extras, INSTALL_COMMAND, str(missing.value).splitlines()[-1]})


@pytest.fixture(scope="module")
def lab(tmp_path_factory, venv_factory):
    home = tmp_path_factory.mktemp("home")
    venv = venv_factory(home / "my venv")
    venv.run_program("python", "-m", "pip", "install", "--no-build-isolation", "-e", ROOT)
    (home / ".profile").write_text(f"PATH={os.defpath}")  # As Debian's /etc/profile does.
    other = home / "jupyter/kernels/python3/kernel.json"
    other.parent.mkdir(parents=True)
    other.write_text(json.dumps({"argv": ["false"], "display_name": "Other", "language": "python"}))
    settings = {"ServerApp": {"open_browser": False, "port": 0}, "LabApp": {"open_browser": False}}
    (home / "jupyter/jupyter_server_config.json").write_text(json.dumps(settings))
    environment = {
        "HOME": str(home),
        "PATH": os.defpath,
        "JUPYTERLAB_DIR": str(Path(sys.prefix, "share/jupyter/lab")),
        "JUPYTER_CONFIG_PATH": str(Path(sys.prefix, "etc/jupyter")),
        "JUPYTER_PREFER_ENV_PATH": "0",
        **{f"JUPYTER_{kind}_DIR": str(home / "jupyter") for kind in ("CONFIG", "DATA", "RUNTIME")},
        "PIP_NO_INDEX": "1",
    }
    log, python = home / "log", shutil.which("python", path=venv.scripts)
    with log.open("wb") as output:
        server = subprocess.Popen(
            [python, "-m", "retrylab", "start"],
            cwd=home,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + 120
        while b"is running at" not in log.read_bytes():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        info = json.loads(next(home.glob("jupyter/jpserver-*.json")).read_text())
        headers = {"Authorization": f"token {info['token']}"}
        with httpx.Client(
            base_url=info["url"], headers=headers, timeout=120, trust_env=False
        ) as api:
            yield SimpleNamespace(api=api, info=info, venv=venv, workspace=home / "workspace")
    finally:
        server.terminate()
        server.wait()


def connect_websocket(lab, path):
    url = f"{lab.info['url'].replace('http', 'ws')}{path}?token={lab.info['token']}"
    return contextlib.closing(websocket.create_connection(url, 120, http_no_proxy=["127.0.0.1"]))


@pytest.fixture(scope="module")
def cell_runner(lab):
    """Provide a function that runs code in the `python3` kernel of `lab` and returns its output."""
    kernel = lab.api.post("/api/kernels", json={"name": "python3", "path": "notebooks"}).json()

    def run_cell(code):
        request = Session().msg("execute_request", {"code": code, "silent": False})
        channel.send(json.dumps(request | {"channel": "shell"}, default=str))
        stdout = ""
        while True:
            reply = json.loads(channel.recv())
            if reply["parent_header"].get("msg_id") == request["msg_id"]:
                content = reply["content"]
                stdout += content.get("text", "") + content.get("evalue", "")
                if content.get("execution_state") == "idle":
                    return stdout

    with connect_websocket(lab, f"api/kernels/{kernel['id']}/channels") as channel:
        yield run_cell


def test_lab_serves_first_lesson_on_loopback_with_course_settings(lab):
    def get_default_setting(plugin, name):
        settings = lab.api.get(f"/lab/api/settings/@jupyterlab/{plugin}").json()
        return settings["schema"]["properties"][name]["default"]

    assert lab.info["hostname"] == "127.0.0.1"
    assert httpx.get(f"{lab.info['url']}api/contents", trust_env=False).status_code == 403
    assert "/lab/tree/notebooks/00_start.ipynb" in lab.api.get("/").headers["location"]
    assert get_default_setting("apputils-extension:notification", "fetchNews") == "false"
    assert get_default_setting("notebook-extension:tracker", "codeCellConfig")["lineWrap"] is True


def test_kernel_uses_retrylab_interpreter_and_loads_extension(lab, cell_runner):
    assert cell_runner("import sys; print('retrylab' in sys.modules, sys.prefix)") == (
        f"True {lab.venv.directory}\n"
    )


def test_lab_terminal_runs_retrylab_grade(lab):
    terminal = lab.api.post("/api/terminals", json={"cwd": "notebooks"}).json()
    with connect_websocket(lab, f"terminals/websocket/{terminal['name']}") as channel:
        channel.send(json.dumps(["stdin", "retrylab grade exercises --lesson 1; echo exit=$?\r"]))
        output = ""
        while not re.search(r"exit=\d", output):
            kind, text = json.loads(channel.recv())
            output += text if kind == "stdout" else ""
    assert "exit=1\r" in output and "not attempted" in output, output


@pytest.mark.parametrize("line", collect_install_commands())
def test_documented_install_command_targets_retrylab_environment(
    line, lab, cell_runner, require_dependency, tmp_path
):
    """Detect pip's target environment with another wheel, as the extra is already installed."""
    assert line.startswith("%pip install ")
    assert shlex.split(line)[2:] in EXTRAS.values()
    for module in ("agno", "onnxruntime"):
        require_dependency(module=module)
    name = tmp_path.name.lower()
    wheel = tmp_path / f"{name}-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(f"{name}.py", "")
        for file, text in {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"{name}-1.dist-info/{file}", text)
    stdout = cell_runner(f"{line} {wheel.as_posix()}")
    assert list(lab.venv.directory.rglob(f"{name}.py")), stdout


def test_start_page_shows_current_progress(lab):
    def fetch_start_page():
        cells = lab.api.get(START_PAGE).json()["content"]["cells"]
        [cell] = [cell for cell in cells if re.search(r"(?m)^progress\(", cell["source"])]
        return cells, cell, cell["outputs"][0]["data"]["text/html"]

    page, answer = lab.workspace / "notebooks/00_start.ipynb", lab.workspace / "exercises/mine.py"
    original_content = page.read_bytes()
    assert "No exercise begun" in fetch_start_page()[2]
    answer.write_text("q_classify_tools = ('z', 0)")
    assert "1 of 2 attempted" in fetch_start_page()[2]
    assert page.read_bytes() == original_content

    notebook = lab.api.get(START_PAGE).json()["content"]
    notebook["cells"], cell, _ = fetch_start_page()
    data, metadata = progress(lab.workspace / "exercises", grade=True)._repr_mimebundle_()
    cell["outputs"][0].update(data=data, metadata=metadata)
    lab.api.put(START_PAGE, json={"type": "notebook", "content": notebook}).raise_for_status()
    assert "0 of 2 passed" in fetch_start_page()[2]
    answer.write_text("q_classify_tools = ('y', 0)")
    assert "1 of 2 attempted" in fetch_start_page()[2]
    answer.unlink()
