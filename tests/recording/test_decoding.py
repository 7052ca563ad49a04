import codecs
import gzip

import pytest

from gputop.recording import decoding
from gputop.recording.decoding import START, DecodedFile, documents

TEXT = "".join(f'{{"name": "é訓😀{number}"}}\n' for number in range(300))
ENCODED = {
    "utf-8": TEXT.encode(),
    "utf-16-le": TEXT.encode("utf-16-le"),
    "utf-16-be": TEXT.encode("utf-16-be"),
    "utf-16-le, marked": codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
    "utf-16-be, marked": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
}


def with_a_tiny_first_member(data):
    return gzip.compress(data[:3]) + gzip.compress(data[3:])


def read(tmp_path, data, positions):
    (tmp_path / "file").write_bytes(data)
    file = DecodedFile(str(tmp_path / "file"))
    try:
        return [b"".join(file.read_from(position)) for position in positions]
    finally:
        file.close()


@pytest.mark.parametrize("pack", [bytes, gzip.compress, with_a_tiny_first_member])
@pytest.mark.parametrize("encoding", ENCODED)
def test_any_position_gives_the_same_text_where_blocks_split_characters(tmp_path, monkeypatch, encoding, pack):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 101)
    monkeypatch.setattr(decoding, "_RESTART_BYTES", 400)
    positions = [0, *range(8000, 0, -173), 0]
    assert read(tmp_path, pack(ENCODED[encoding]), positions) == [TEXT.encode()[start:] for start in positions]


def test_damaged_utf_8_is_not_patched_up(tmp_path):
    assert read(tmp_path, b'{"a": "\xff"}\n', [0]) == [b'{"a": "\xff"}\n']


@pytest.mark.parametrize("block_bytes", [1, 3, 1000])
def test_reading_can_go_on_from_each_documents_location(block_bytes):
    text = bytes(9) + b'{"a":1}\r\n\n{\n "b": 2\n}\n' + bytes(5) + b'{"c":3}\n{"d"'

    def from_(start):
        rest = text[start.position :]
        return list(documents((rest[at : at + block_bytes] for at in range(0, len(rest), block_bytes)), start))

    found = from_(START)
    assert [(each.location.line, each.finished) for each in found] == [(1, True), (3, True), (6, True), (7, False)]
    assert [from_(each.location) for each in found] == [found[number:] for number in range(4)]
