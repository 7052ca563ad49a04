"""The decoding of what the tracer sends."""

import random

import msgspec
import pytest

from gputop.cuda.trace import records
from gputop.cuda.trace.records import decode


def any_record(chance):
    def number():
        return chance.randrange(2 ** chance.choice([4, 32, 64]))

    def text():
        return "".join(chance.choices('a"\\\n],\x00é名🚀', k=chance.randrange(6)))

    times, sizes = (number(), number(), number()), (number(), 1, 1)
    return chance.choice([
        records.DeviceRecord(number(), 90, 132, text()),
        records.ShapeRecord(*times, sizes, sizes, 32, number(), text()),
        records.StackRecord(number(), [(text(), number(), text()) for _ in range(chance.randrange(3))]),
        records.KernelRecord(*times, number()),
        records.CopyRecord(*times, 0, chance.randrange(12), number(), chance.random() < 0.5),
        records.FillRecord(*times),
        records.CallRecord(*times, text(), number()),
        records.StartRecord(number(), True),
        records.EndRecord(number()),
        records.DroppedRecord(number()),
        records.ProblemRecord(text(), text()),
    ])  # fmt: skip


@pytest.mark.parametrize("seed", range(5))
def test_records_are_the_same_wherever_their_bytes_are_split(seed):
    chance = random.Random(seed)
    sent = [any_record(chance) for _ in range(20)]
    data = msgspec.json.Encoder().encode_lines(sent)
    for split in range(len(data) + 1):
        first, rest = decode(data[:split])
        second, left = decode(rest + data[split:])
        assert (len(first), first + second, left) == (data[:split].count(b"\n"), sent, b"")


@pytest.mark.parametrize("line", [b'["newer",1]', b'["end"]', b'["end","soon"]', b"\xff"])
def test_a_line_of_another_version_is_a_decode_error(line):
    with pytest.raises(msgspec.DecodeError):
        decode(line + b"\n")
