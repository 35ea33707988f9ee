"""Deterministic fault injection for testing the retry safety of agent tool calls."""

import sys
from importlib import import_module

import lazy_loader

__version__ = "0.2.0"

# The names in __init__.pyi load on first use, so `import retrylab.retry` loads no simulator.
__getattr__, _, _stub_names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _stub_names if name not in ("live", "views")]


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: object) -> None:
    """Install the IPython extension in `shell`, where it records executed cells for `check`.

    Both `%load_ext retrylab` and `import retrylab` call this function.
    """
    import_module("retrylab.course.extension").install_exception_handler()


if "IPython" in sys.modules:
    load_ipython_extension(None)
