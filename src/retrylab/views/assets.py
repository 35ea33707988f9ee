"""Bundle the scripts and styles in static/ for inlining, so that a page makes no requests."""

from __future__ import annotations

from importlib.resources import files

from retrylab.views.palette import build_theme_css


def _concatenate_files(names: tuple[str, ...]) -> str:
    directory = files("retrylab.views") / "static"
    return "\n".join((directory / name).read_text(encoding="utf-8") for name in names)


def bundle_scripts(*names: str) -> str:
    """Concatenate dom.js and the files `names` into one module with a shared top-level scope."""
    return _concatenate_files(("dom.js", *names))


def bundle_styles(*names: str) -> str:
    """Concatenate the theme's CSS and the stylesheets `names`."""
    return build_theme_css() + _concatenate_files(names)
