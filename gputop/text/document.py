"""A page of text, before it is laid out. `printer.py` prints it, and the screen's `DocumentView` shows it.

Its texts may be anybody's: both make them printable. Only the screen shows their styles.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gputop.text.styles import PLAIN, Span
from gputop.text.tables import Column

Text = str | Sequence[Span]
Field = tuple[str, str | None]
"""A label and its value. A field without a value is left out."""


class Heading(NamedTuple):
    text: str


class Paragraph(NamedTuple):
    """It is wrapped, and hangs beside its margin."""

    text: Text
    margin: Text = ""


class Fields(NamedTuple):
    """Each value is wrapped beside its label. With a title, they are followed by an empty line."""

    rows: Sequence[Field]
    title: str = ""
    label_cells: int = 14
    """In print. The screen goes by the longest label."""


class Table(NamedTuple):
    """Columns drop out by rank until it fits, and so does one whose cells are all None.

    With a title, it is followed by an empty line. Without rows it is left out, title and all.
    """

    columns: Sequence[Column]
    rows: Sequence[Sequence[str | None]]
    title: str = ""
    last_is_cropped_to: int | None = None
    """In print, the last column then gets the room that the others leave, but at least so many cells."""


class CodeLine(NamedTuple):
    place: Text
    source: str | None
    share_pct: float | None = None


class Remark(NamedTuple):
    """A sentence, and the lines of code that it is about. In print its label sets it off, and on the screen a gap."""

    label: str
    sentence: Text
    lines: Sequence[CodeLine] = ()


Block = str | Heading | Paragraph | Fields | Table | Remark
"""A string is a line that is printed as it is."""
Document = Sequence[Block]


def spans_of(text: Text) -> Sequence[Span]:
    return [(text, PLAIN)] if isinstance(text, str) else text
