"""One document, as it is printed and as the screen shows it."""

import pytest

from gputop.text import width
from gputop.text.document import CodeLine, Fields, Heading, Paragraph, Remark, Table
from gputop.text.printer import render
from gputop.text.tables import Column
from gputop.tui.widgets.document import draw


def shown(document, cells):
    return [text.replace("\0", "").rstrip() for text, _styles in draw(document, cells)]


pytestmark = pytest.mark.parametrize("lay_out", [render, shown])


def test_nobodys_text_can_steer_the_terminal(lay_out):
    text = "a\x1b[2J\nb"
    document = [
        text,
        Heading(text),
        Paragraph(text, margin=text),
        Fields([("Label", text)], title=text),
        Table([Column("NAME")], [[text]], title=text),
        Remark("Lines", text, [CodeLine(text, source=text)]),
    ]
    page = "".join(lay_out(document, 80))
    assert page.isprintable()
    assert page.count(r"a\x1b[2J\nb") == 11


def test_a_table_drops_its_empty_columns_and_then_those_of_the_highest_rank(lay_out):
    columns = [Column("HOST"), Column("NAME", is_text=True), Column("TIME", rank=2), Column("PID", rank=1)]
    table = Table(columns, [[None, "訓練.py", "5 s", "7"]])
    assert lay_out([table], 80) == ["NAME     TIME  PID", "訓練.py   5 s    7"]
    assert lay_out([table], 17) == ["NAME     PID", "訓練.py    7"]


def test_a_title_with_nothing_under_it_is_left_out(lay_out):
    assert lay_out([Fields([("User", None)], "Process"), Table([Column("PID")], [], "Jobs")], 80) == []


def test_a_paragraph_hangs_beside_its_margin(lay_out):
    first, *others = lines = lay_out([Paragraph("word " * 20 + "end", margin="12:00 ")], 40)
    assert first.startswith("12:00 word")
    assert {line[:10] for line in others} == {"      word"}
    assert max(map(width, lines)) <= 40
