"""SVG primitives and text measurement. All text is escaped in this module.

Each label has an explicit `textLength`, so that the layout does not depend on the installed fonts.
"""

from __future__ import annotations

from base64 import b64encode
from functools import lru_cache
from html import escape
from unicodedata import combining, east_asian_width

from retrylab.views.palette import BACKGROUND, BORDER, FONT, FOREGROUND
from retrylab.views.trace_rows import replace_unprintable

FONT_SIZE = 12
"""The font size of all text except headings, in pixels."""
MIN_FONT_SIZE = 11
"""The font size in pixels at which an image stops scaling down and scrolls instead."""

# Widths in ems, between those of narrow fonts such as Arial and wide ones such as DejaVu Sans.
_CHARACTERS_BY_WIDTH = {
    0.26: "'ijl|",
    0.31: " !,./:;I[\\]ft·",
    0.37: '()-`r{}"*',
    0.53: "Jcksvxyz",
    0.68: "&ABEFKPSTVXYZ+<=>~",
    0.76: "CDGHNOQRUw",
    0.9: "Mm%→◆✕▲✓✗",
    1.0: "W@…",
}
_WIDTH_BY_CHARACTER = {
    character: ems for ems, characters in _CHARACTERS_BY_WIDTH.items() for character in characters
}


def _estimate_character_width(character: str) -> float:
    if character in _WIDTH_BY_CHARACTER or character.isascii():
        return _WIDTH_BY_CHARACTER.get(character, 0.59)
    if combining(character):
        return 0
    return 1 if east_asian_width(character) in "WF" else 0.62


@lru_cache(maxsize=4096)
def measure_text(text: str, size: float = FONT_SIZE, bold: bool = False) -> float:
    """Return the estimated width of `text` in pixels."""
    return sum(map(_estimate_character_width, text)) * size * (1.1 if bold else 1)


def truncate_text(text: str, max_width: float, size: float = FONT_SIZE, bold: bool = False) -> str:
    """Truncate `text` with an ellipsis so that it is at most `max_width` pixels wide."""
    if measure_text(text, size, bold) <= max_width:
        return text
    width = measure_text("…", size, bold)
    prefix = ""
    for character in text:
        width += measure_text(character, size, bold)
        if width > max_width:
            break
        prefix += character
    return prefix.rstrip() + "…"


def wrap_text(text: str, max_width: float, size: float = FONT_SIZE) -> list[str]:
    """Wrap `text` to at most two lines of `max_width` pixels, preferring to break at a space."""
    first = truncate_text(text, max_width, size)
    if first == text:
        return [text]
    break_index = len(first) - 1
    space = text.rfind(" ", break_index // 2, break_index + 1)
    break_index = space if space > 0 else break_index
    return [text[:break_index], truncate_text(text[break_index:].lstrip(), max_width, size)]


def render_label(
    x: float,
    y: float,
    text: str,
    colour: str = FOREGROUND,
    size: float = FONT_SIZE,
    anchor: str = "start",
    bold: bool = False,
    halo: bool = False,
) -> str:
    """Return an SVG `<text>` element that displays `text` at (`x`, `y`).

    If `halo` is true, an outline masks the lines behind the text.
    """
    text = replace_unprintable(text)
    style = ' font-weight="bold"' if bold else ""
    if halo:
        style += (
            f' stroke="{BACKGROUND}" stroke-width="4" paint-order="stroke" stroke-linejoin="round"'
        )
    return (
        f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}" font-size="{size}" '
        f'textLength="{measure_text(text, size, bold):.1f}" lengthAdjust="spacingAndGlyphs" '
        f'text-anchor="{anchor}"{style}>{escape(text)}</text>'
    )


def render_box(
    x: float,
    y: float,
    width: float,
    height: float,
    fill: str,
    stroke: str = "none",
    radius: int = 4,
) -> str:
    return (
        f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" '
        f'rx="{radius}" fill="{fill}" stroke="{stroke}"/>'
    )


def render_line(
    x1: float, y1: float, x2: float, y2: float, colour: str, width: float = 1.5, dash: str = ""
) -> str:
    dashes = f' stroke-dasharray="{dash}"' if dash else ""
    return (
        f'<path d="M{x1:.0f} {y1:.0f}L{x2:.0f} {y2:.0f}" stroke="{colour}" '
        f'stroke-width="{width}"{dashes}/>'
    )


def render_arrow(x1: float, x2: float, y: float, colour: str, dash: str = "") -> str:
    head_offset = -9 if x2 > x1 else 9
    tip = f'<path d="M{x2:.0f} {y:.0f}l{head_offset} -4.5v9z" fill="{colour}"/>'
    return render_line(x1, y, x2 + head_offset, y, colour, dash=dash) + tip


def render_cross(x: float, y: float, colour: str) -> str:
    return render_line(x - 6, y - 6, x + 6, y + 6, colour, 3) + render_line(
        x - 6, y + 6, x + 6, y - 6, colour, 3
    )


def render_dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{colour}"/>'


def render_group(name: str, shapes: str) -> str:
    return f'<g class="{name}">{shapes}</g>'


def render_document(width: float, height: float, title: str, shapes: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="0 0 {width:.0f} {height:.0f}" font-family="{FONT}" role="img" '
        'xml:space="preserve" text-rendering="geometricPrecision">'
        f"<title>{escape(replace_unprintable(title))}</title>"
        f"{render_box(1, 1, width - 2, height - 2, BACKGROUND, BORDER, 8)}{''.join(shapes)}</svg>"
    )


def render_image(svg: str, width: float, alt: str) -> str:
    """Embed `svg` in an `<img>`, because Jupyter strips inline SVG from untrusted notebooks."""
    source = f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
    min_width = width * MIN_FONT_SIZE / FONT_SIZE
    alt_text = escape(replace_unprintable(alt))
    style = f"max-width:100%;min-width:{min_width:.0f}px;height:auto;display:block"
    return (
        f'<div style="overflow-x:auto"><img src="{source}" alt="{alt_text}" style="{style}"></div>'
    )
