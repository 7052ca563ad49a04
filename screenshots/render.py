"""Draws what `tmux capture-pane -e` printed as a PNG. Needs Pillow and the DejaVu fonts."""

import re
import unicodedata

from PIL import Image, ImageColor, ImageDraw, ImageFont

CELL_W, CELL_H, MARGIN = 10, 20, 14
# Background, foreground, then red, green, yellow, blue, magenta and cyan.
THEMES = {
    "dark": ("#14161b", "#d8dee9", "#f07178", "#8fd18a", "#ebcb7b", "#6fa8f5", "#c792ea", "#6fd0dd"),
    "light": ("#fdfdfb", "#24292f", "#cf222e", "#1a7f37", "#9a6700", "#0969da", "#8250df", "#1b7c93"),
}
SHADES = {"▒": lambda x, y: (x + y) % 2 == 0, "░": lambda x, y: x % 2 == y % 2 == 0}


def styled_cells(capture):
    attributes, colour = set(), 1
    for row, text in enumerate(capture.splitlines()):
        column = 0
        for codes, character in re.findall(r"\x1b\[([\d;]*)m|(.)", text):
            if character:
                yield column, row, character, attributes, colour
                column += 1 + (unicodedata.east_asian_width(character) in "WF")
                continue
            for code in (int(code or 0) for code in codes.split(";")):
                colour = code - 29 if 31 <= code <= 36 else 1 if code in (0, 39) else colour
                cleared = {0: {1, 2, 7}, 22: {1, 2}, 27: {7}}.get(code, set())
                attributes = (attributes | {code} & {1, 2, 7}) - cleared


def draw_cell(draw, x, y, character, ink, font):
    """Terminals draw blocks and shades themselves, since fonts leave gaps."""
    code = ord(character)
    if 0x2581 <= code <= 0x2588:
        draw.rectangle([x, y + CELL_H - (code - 0x2580) * CELL_H // 8, x + CELL_W - 1, y + CELL_H - 1], ink)
    elif character in SHADES:
        for dot_x in range(x, x + CELL_W):
            draw.point([(dot_x, dot_y) for dot_y in range(y, y + CELL_H) if SHADES[character](dot_x, dot_y)], ink)
    elif character in "━╸─":
        thick = character != "─"
        right = x + (CELL_W // 2 if character == "╸" else CELL_W) - 1
        draw.rectangle([x, y + 10 - 2 * thick, right, y + 10 + thick], ink)
    else:
        draw.text((x, y), character, ink, font)


def render(capture, columns, rows, theme="dark"):
    colours = [ImageColor.getrgb(each) for each in THEMES[theme]]
    fonts = [ImageFont.truetype(f"DejaVuSansMono{weight}.ttf", 16.6) for weight in ("", "-Bold")]
    image = Image.new("RGB", (columns * CELL_W + 2 * MARGIN, rows * CELL_H + 2 * MARGIN), colours[0])
    draw = ImageDraw.Draw(image)
    for column, row, character, attributes, colour in styled_cells(capture):
        x, y, ink = MARGIN + column * CELL_W, MARGIN + row * CELL_H, colours[colour]
        if 2 in attributes:
            ink = tuple(round(0.55 * front + 0.45 * back) for front, back in zip(ink, colours[0], strict=True))
        if 7 in attributes:
            draw.rectangle([x, y, x + CELL_W - 1, y + CELL_H - 1], ink)
            ink = colours[0]
        draw_cell(draw, x, y, character, ink, fonts[1 in attributes])
    return image
