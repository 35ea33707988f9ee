"""The colour palette. Static images have a white background, so they work in both themes."""

FOREGROUND = "#1f2933"
MUTED = "#5c6875"
BORDER = "#cbd2d9"
BACKGROUND = "#ffffff"
BLUE = "#1f63b5"
GREEN = "#177545"
ORANGE = "#a84d00"
RED = "#c62828"
PURPLE = "#7b3fb3"
TEAL = "#00747f"
PINK = "#a3266f"
OLIVE = "#6b6400"
TINTS = {BLUE: "#e6f0fb", GREEN: "#e3f5ea", ORANGE: "#fff0dc", RED: "#fdeaea", MUTED: "#f1f3f5"}
SERIES = (BLUE, ORANGE, GREEN, PURPLE, RED, TEAL)
FONT = "Helvetica,Arial,'Liberation Sans',sans-serif"

_THEME_COLOURS = {
    "ink": (FOREGROUND, "#e4e7eb"),
    "muted": (MUTED, "#9fabb8"),
    "rule": (BORDER, "#444c56"),
    "paper": (BACKGROUND, "#181b20"),
    "blue": (BLUE, "#79b8ff"),
    "green": (GREEN, "#56d396"),
    "orange": (ORANGE, "#ffab57"),
    "red": (RED, "#ff8585"),
    "purple": (PURPLE, "#c9a2f5"),
    "teal": (TEAL, "#52cfd9"),
    "pink": (PINK, "#f593c9"),
    "olive": (OLIVE, "#d2c95a"),
    "blue-tint": (TINTS[BLUE], "#17293f"),
    "green-tint": (TINTS[GREEN], "#153325"),
    "orange-tint": (TINTS[ORANGE], "#3b2912"),
    "red-tint": (TINTS[RED], "#3d1d1f"),
    "muted-tint": (TINTS[MUTED], "#23272e"),
}
_STORED_COLOURS = {"muted": "#616e7c", "green": "#1a7f4b", "orange": "#b85500"}
"""The colours of the diagrams in records of version 0.1, which reports still display."""


def build_theme_css() -> str:
    """Return CSS that defines a light/dark variable per colour and applies it to SVG shapes."""
    rules = []
    for name, (light, dark) in _THEME_COLOURS.items():
        rules.append(f".rl {{ --rl-{name}: light-dark({light}, {dark}) }}")
        for colour in filter(None, [light, _STORED_COLOURS.get(name)]):
            rules.append(f'.rl [fill="{colour}"] {{ fill: var(--rl-{name}) }}')
            rules.append(f'.rl [stroke="{colour}"] {{ stroke: var(--rl-{name}) }}')
    return "\n".join(rules)
