"""Styles, a character each. Only the terminal's own colours, so light, dark and 16-colour terminals all work."""

Span = tuple[str, str]
"""Text, and one style for all of it or one for each cell."""

PLAIN, DIM, BOLD, SELECTED, BADGE, ALARM = " ", "d", "b", "s", "!", "X"
GREEN, CYAN, MAGENTA, YELLOW, RED, BLUE = "g", "c", "m", "y", "r", "u"
ACCENT = CYAN.upper()
_COLOURS = {GREEN: "green", CYAN: "cyan", MAGENTA: "magenta", YELLOW: "yellow", RED: "red", BLUE: "blue"}

# What each stands for, in Rich's words.
STYLES = {
    PLAIN: "none",
    DIM: "dim",
    BOLD: "bold",
    SELECTED: "reverse",
    BADGE: "bold reverse yellow",
    ALARM: "bold reverse red",
    **_COLOURS,
    **{code.upper(): f"bold {name}" for code, name in _COLOURS.items()},
}


def bold(style: str) -> str:
    return style.upper() if style in _COLOURS else BOLD
