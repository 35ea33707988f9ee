"""Automate an installed Firefox over WebDriver BiDi, with a subset of Playwright's `Page` API.

Playwright needs its own patched Firefox, and its BiDi mode sends commands that Firefox ESR lacks.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from websockets.sync.client import ClientConnection, connect

# Without DNS and a proxy, Firefox cannot reach its update and telemetry services.
PREFERENCES = """\
user_pref("network.dns.disabled", true);
user_pref("network.proxy.type", 0);
"""
WEBDRIVER_KEY_CODES = {"Backspace": "\ue003", "Home": "\ue011", "ArrowDown": "\ue015"}


def find_firefox() -> str | None:
    names = [os.environ.get("FIREFOX", "firefox-esr"), "firefox"]
    return next(filter(None, map(shutil.which, names)), None)


class FirefoxPage:
    """A Firefox tab. `viewport` is its size in pixels, and `timeout_seconds` limits each wait."""

    def __init__(
        self, connection: ClientConnection, viewport: dict[str, int], timeout_seconds: float
    ) -> None:
        self._connection = connection
        self._timeout_seconds = timeout_seconds
        self._command_ids = count()
        self._send_command("session.new", capabilities={})
        self._context = self._send_command("browsingContext.create", type="tab")["context"]
        self._send_command("browsingContext.setViewport", context=self._context, viewport=viewport)

    def goto(self, url: str) -> None:
        self._send_command(
            "browsingContext.navigate", context=self._context, url=url, wait="complete"
        )

    def evaluate(self, expression: str) -> Any:
        """Return the awaited value of `expression` if it is a primitive."""
        return self._evaluate_remote_value(expression).get("value")

    def wait_for_function(self, expression: str) -> None:
        deadline = time.monotonic() + self._timeout_seconds
        while not self.evaluate(f"Boolean({expression})"):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{expression} was still false after {self._timeout_seconds} s")
            time.sleep(0.1)

    def wait_for_timeout(self, milliseconds: float) -> None:
        time.sleep(milliseconds / 1000)

    def click(self, selector: str) -> None:
        """Click the centre of the first element that matches `selector` with the mouse."""
        element = self._scroll_to_element(selector)
        self._perform_actions(
            "pointer",
            {"type": "pointerMove", "x": 0, "y": 0, "origin": element},
            {"type": "pointerDown", "button": 0},
            {"type": "pointerUp", "button": 0},
        )

    def press(self, selector: str, key: str) -> None:
        """Focus the first element that matches `selector`, and press `key`."""
        self.evaluate(f"document.querySelector({json.dumps(selector)}).focus()")
        value = WEBDRIVER_KEY_CODES.get(key, key)
        self._perform_actions(
            "key", {"type": "keyDown", "value": value}, {"type": "keyUp", "value": value}
        )

    def _scroll_to_element(self, selector: str) -> dict[str, Any]:
        """Scroll to the first match of `selector`, and return it as a pointer origin."""
        query = f"document.querySelector({json.dumps(selector)})"
        self.wait_for_function(query)
        self.evaluate(f"{query}.scrollIntoView({{block: 'nearest'}})")
        return {"type": "element", "element": self._evaluate_remote_value(query)}

    def _perform_actions(self, device: str, *actions: dict[str, Any]) -> None:
        source = {"type": device, "id": device, "actions": actions}
        self._send_command("input.performActions", context=self._context, actions=[source])

    def _evaluate_remote_value(self, expression: str) -> dict[str, Any]:
        target = {"context": self._context}
        result = self._send_command(
            "script.evaluate", expression=expression, target=target, awaitPromise=True
        )
        if result["type"] == "exception":
            raise RuntimeError(f"{expression} raised {result['exceptionDetails']['text']}")
        return result["result"]

    def _send_command(self, method: str, **params: Any) -> dict[str, Any]:
        command = {"id": next(self._command_ids), "method": method, "params": params}
        self._connection.send(json.dumps(command))
        # The session subscribes to no events, so the next message is this command's response.
        response = json.loads(self._connection.recv(self._timeout_seconds))
        if response["type"] == "error":
            raise RuntimeError(f"{method} failed with {response['error']}: {response['message']}")
        return response["result"]


@contextlib.contextmanager
def open_firefox_page(viewport: dict[str, int], timeout_seconds: float) -> Iterator[FirefoxPage]:
    """Start headless Firefox with a temporary profile, and yield a tab of the size `viewport`."""
    executable = find_firefox()
    if not executable:
        raise FileNotFoundError(
            "No Firefox executable is on PATH. Install Firefox, or set the FIREFOX environment "
            "variable to its path."
        )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile_directory:
        Path(profile_directory, "user.js").write_text(PREFERENCES, encoding="utf-8")
        log_path = Path(profile_directory, "firefox.log")
        options = ["--headless", "--no-remote", "--remote-debugging-port=0"]
        with log_path.open("wb") as log:
            command = [executable, *options, "--profile", profile_directory]
            process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            url = _wait_for_bidi_url(process, log_path, timeout_seconds)
            with connect(f"{url}/session", proxy=None, max_size=None, open_timeout=None) as socket:
                yield FirefoxPage(socket, viewport, timeout_seconds)
        finally:
            process.kill()
            process.wait()


def _wait_for_bidi_url(process: subprocess.Popen, log_path: Path, timeout_seconds: float) -> str:
    deadline = time.monotonic() + timeout_seconds
    while True:
        log_text = log_path.read_text(encoding="utf-8", errors="replace")
        if match := re.search(r"WebDriver BiDi listening on (ws://\S+)\n", log_text):
            return match[1]
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"Firefox did not start:\n{log_text}")
        time.sleep(0.1)
