"""A separate `os.environ` for a process that is given as a function and has an `env`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from retrylab.core.patching.attributes import set_attribute


class ProcessEnvironment:
    """The environment variables of one process, which are swapped in while its code runs."""

    def __init__(self, env: Mapping[str, str]) -> None:
        environ: Any = os.environ
        added = {environ.encodekey(name): environ.encodevalue(value) for name, value in env.items()}
        variables = environ._data | added
        mappings = [os.environ, os.environb] if os.supports_bytes_environ else [os.environ]
        self._patches = [
            *(set_attribute(mapping, "_data", variables) for mapping in mappings),
            # What the app sets, as load_dotenv does, must not reach the real environment.
            set_attribute(os, "putenv", lambda name, value: None),
            set_attribute(os, "unsetenv", lambda name: None),
        ]
        self._undo = ExitStack()

    def install_variables(self) -> None:
        for patch in self._patches:
            patch(self._undo)

    def restore_variables(self) -> None:
        self._undo.close()
