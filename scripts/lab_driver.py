"""Automate JupyterLab or Notebook 7 in a browser, for screenshots, tests and benchmarks."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import quote

from firefox_driver import FirefoxPage, open_firefox_page
from playwright.sync_api import Browser, Locator, Page, sync_playwright

from retrylab.workspace.launch import build_lab_arguments, build_lab_environment

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
CONTROLS = (
    "select, .widget-toggle-buttons, .widget-radio-box, input[type=checkbox], .noUi-handle, "
    "input[type=text], textarea, .widget-button"
)
NOTEBOOK_PANEL = "window.jupyterapp.shell.currentWidget"
KERNEL_IS_IDLE = f"{NOTEBOOK_PANEL}?.sessionContext?.session?.kernel?.status === 'idle'"
NO_WIDGET_REFERENCES = f"""[...{NOTEBOOK_PANEL}.model.cells]
    .flatMap(cell => cell.outputs?.toJSON() ?? [])
    .filter(output => output.data?.["application/vnd.jupyter.widget-view+json"])
    .every(output => !output.data["text/html"]?.includes("retrylab-slot"))"""
ALL_WIDGETS_MOUNTED = """[
    ...document.querySelectorAll(".retrylab-slot:not(.retrylab-for-none)")
].every(
    slot => slot.querySelector(".retrylab-status")
        && !slot.querySelector(".retrylab-picture:empty"))"""
TIMEOUT_SECONDS = 400
"""The timeout for starting a server or a kernel, or running a notebook, under load."""

BrowserName = Literal["chromium", "firefox"]
FrontEnd = Literal["jupyterlab", "notebook"]


def find_chromium() -> str | None:
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    return next(filter(None, map(shutil.which, names)), None)


class Server(NamedTuple):
    process: subprocess.Popen
    url: str
    token: str


class Lab:
    """A browser tab connected to a Jupyter server. Methods that use locators need Chromium."""

    def __init__(self, page: Page | FirefoxPage, front_end: FrontEnd, server: Server) -> None:
        self.page = page
        self.server = server
        self._front_end = front_end

    def open_notebook(self, notebook: str) -> None:
        """Open `notebook`, a path relative to the server root, and wait for its kernel."""
        route = "lab/tree" if self._front_end == "jupyterlab" else "notebooks"
        query = f"reset&token={self.server.token}"
        self.page.goto(f"{self.server.url}{route}/{quote(notebook)}?{query}")
        self.page.wait_for_function(f"window.jupyterapp && {KERNEL_IS_IDLE}")
        self.page.wait_for_function("!document.getElementById('jupyterlab-splash')")
        self.page.evaluate("window.jupyterapp.shell.collapseLeft()")

    def run_all_cells(self) -> None:
        self.page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells')")
        self.wait_until_idle()

    def restart_kernel(self) -> None:
        self.page.evaluate(f"{NOTEBOOK_PANEL}.sessionContext.restartKernel()")
        self.wait_until_idle()

    def save_notebook(self) -> None:
        self.page.evaluate(f"{NOTEBOOK_PANEL}.context.save()")

    def wait_until_idle(self) -> None:
        """Wait until the kernel has stayed idle long enough for a debounced redraw to start."""
        idle_poll_count = 0
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while idle_poll_count < 8:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"The kernel did not become idle within the {TIMEOUT_SECONDS} s timeout."
                )
            self.page.wait_for_timeout(100)
            idle_poll_count = idle_poll_count + 1 if self.page.evaluate(KERNEL_IS_IDLE) else 0

    def get_errors(self) -> list[str]:
        """Return the text of each traceback, stderr output and widget display error."""
        outputs = self.page.locator(
            ".jp-OutputArea-output[data-mime-type='application/vnd.jupyter.stderr'], "
            ".jp-OutputArea-output[data-mime-type='application/vnd.jupyter.error'], "
            ".jupyter-widgets-error-widget"
        )
        return outputs.all_inner_texts()

    def wait_until_mounted(self) -> None:
        """Wait until every snapshot is replaced by its live widget."""
        self.page.wait_for_function(NO_WIDGET_REFERENCES)
        self.page.wait_for_function(ALL_WIDGETS_MOUNTED)

    def wait_for_widgets(self) -> list[Locator]:
        """Return the notebook's widgets, after all of them are mounted."""
        self.wait_until_mounted()
        return self.page.locator(".jp-Notebook .retrylab-widget").all()

    def get_output_html(self, widget: Locator) -> str:
        return "".join(part.inner_html() for part in widget.locator(".retrylab-picture").all())

    def find_controls(self, widget: Locator) -> list[Locator]:
        candidates = widget.locator(CONTROLS).all()
        return [control for control in candidates if control.is_visible() and control.is_enabled()]

    def change_control(self, control: Locator) -> str:
        """Set `control` to a different value through the UI, and return a description of the
        action.
        """
        tag, kind, classes = control.evaluate("e => [e.tagName, e.type, e.className]")
        if tag == "SELECT":
            index = control.evaluate("e => (e.selectedIndex + 1) % e.options.length")
            control.select_option(index=index)
            return f"chose {control.evaluate('e => e.selectedOptions[0].text')!r}"
        if "widget-toggle-buttons" in classes:
            button = control.locator("button:not(.mod-active)").last
            label = button.inner_text().strip()
            button.click()
            return f"pressed {label!r}"
        if "widget-radio-box" in classes:
            control.locator("input:not(:checked)").last.click()
            return "chose another radio button"
        if "noUi-handle" in classes:
            at_end = control.get_attribute("aria-valuenow") == control.get_attribute(
                "aria-valuemax"
            )
            control.press("ArrowLeft" if at_end else "ArrowRight")
            return "moved a slider"
        if kind in ("text", "textarea"):
            control.fill("" if control.input_value() else "x")
            control.press("Tab")
            return "edited a text box"
        control.click()
        return f"clicked a {'checkbox' if kind == 'checkbox' else 'button'}"

    def inject_fault(self, widget: Locator) -> str:
        """Inject a fault at the first step of `widget` through the UI. Return its description."""
        widget.locator(".rl-row[aria-haspopup]").first.click(position={"x": 14, "y": 14})
        item = widget.locator(".rl-item:not([aria-checked=true])").last
        kind = item.locator("b").inner_text()
        item.click()
        self.wait_until_idle()
        return f"chose {kind!r} in the diagram"

    def exercise_widget(self, widget: Locator) -> tuple[bool, list[str]]:
        """Change the controls of `widget` until its output changes.

        Return `(output_changed, actions)`.
        """
        actions = []
        if widget.locator(".rl-row[aria-haspopup]").count():
            plan = widget.locator(".rl-plan").inner_text()
            actions.append(self.inject_fault(widget))
            return widget.locator(".rl-plan").inner_text() != plan, actions
        before = self.get_output_html(widget)
        for control in self.find_controls(widget):
            actions.append(self.change_control(control))
            self.wait_until_idle()
            if self.get_output_html(widget) != before:
                return True, actions
        return False, actions

    def close_notebook(self) -> None:
        self.page.evaluate(f"{NOTEBOOK_PANEL}.sessionContext.shutdown()")


@contextlib.contextmanager
def open_browser(**environment: str) -> Iterator[Browser]:
    chromium = find_chromium()
    if not chromium:
        raise FileNotFoundError(
            "No Chromium executable is on PATH. Install Chromium, or set the CHROMIUM "
            "environment variable to its path."
        )
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=CHROMIUM_FLAGS, env={**os.environ, **environment}
        )
        yield browser
        browser.close()


@contextlib.contextmanager
def _open_chromium_page(viewport: dict[str, int], scale: int) -> Iterator[Page]:
    with open_browser() as browser:
        page = browser.new_page(viewport=viewport, device_scale_factor=scale)
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        page.on("dialog", lambda dialog: dialog.accept())
        yield page


@contextlib.contextmanager
def open_lab(
    root: Path,
    *,
    front_end: FrontEnd = "jupyterlab",
    browser_name: BrowserName = "chromium",
    dark: bool = False,
    width: int = 1280,
    scale: int = 1,
) -> Iterator[Lab]:
    """Serve `root` with `front_end` on loopback, with temporary settings.

    The server writes to `root`, so pass a copy. `scale` applies only to Chromium.
    """
    viewport = {"width": width, "height": 1400}
    if browser_name == "firefox":
        page_context = open_firefox_page(viewport, TIMEOUT_SECONDS)
    else:
        page_context = _open_chromium_page(viewport, scale)
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        _start_server(root, front_end, Path(temporary_directory), dark) as server,
        page_context as page,
    ):
        yield Lab(page, front_end, server)


def write_notebook(path: Path, *sources: str) -> None:
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    notebook = {
        "cells": [cell | {"id": f"c{n}", "source": text} for n, text in enumerate(sources)],
        "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    path.write_text(json.dumps(notebook), encoding="utf-8")


def _build_server_arguments(root: Path, front_end: FrontEnd) -> list[str]:
    if front_end == "jupyterlab":
        return [*build_lab_arguments(root), "--LabApp.expose_app_in_browser=True"]
    # A user's own server has neither the kernel spec nor the contents manager of `retrylab start`.
    return [
        *("--ip=127.0.0.1", "--allow-root", f"--ServerApp.root_dir={root}"),
        "--JupyterNotebookApp.expose_app_in_browser=True",
    ]


@contextlib.contextmanager
def _start_server(
    root: Path, front_end: FrontEnd, state_directory: Path, dark: bool
) -> Iterator[Server]:
    settings = {
        "apputils-extension/themes": {"theme": f"JupyterLab {'Dark' if dark else 'Light'}"},
        # Disable windowing, which removes off-screen cells from the DOM.
        "notebook-extension/tracker": {"windowingMode": "none", "scrollPastEnd": False},
    }
    for plugin, values in settings.items():
        file = state_directory / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values), encoding="utf-8")
    token = secrets.token_hex(16)
    environment = os.environ | {
        **build_lab_environment(),
        "PYTHONUNBUFFERED": "1",  # Jupyter ignores a SIGTERM that interrupts a buffered log write.
        "JUPYTER_TOKEN": token,
        "JUPYTER_CONFIG_DIR": str(state_directory / "config"),
        "JUPYTER_DATA_DIR": str(state_directory / "data"),
        "JUPYTER_RUNTIME_DIR": str(state_directory / "runtime"),
        "JUPYTERLAB_SETTINGS_DIR": str(state_directory / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(state_directory / "workspaces"),
    }
    environment.pop("RETRYLAB_PROGRESS", None)
    command = [
        *(sys.executable, "-m", front_end, "--no-browser", "--port=0"),
        *_build_server_arguments(root, front_end),
    ]
    log = state_directory / "lab.log"
    with log.open("wb") as output:
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            is_running = "is running at" in log.read_text(encoding="utf-8", errors="replace")
            # The server writes this file only after it has logged that it is running.
            info = next((state_directory / "runtime").glob("jpserver-*.json"), None)
            if is_running and info and info.stat().st_size:
                yield Server(server, json.loads(info.read_text(encoding="utf-8"))["url"], token)
                return
            time.sleep(0.1)
        raise RuntimeError(f"{front_end} did not start:\n{log.read_text(encoding='utf-8')}")
    finally:
        server.terminate()
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()
