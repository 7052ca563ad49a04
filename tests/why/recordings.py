"""Recordings of all that a `JobProfile` was given during `gputop run --why`, which replay without a GPU.

`python -m tests.why.recordings` has three commands, of which test_real_findings.py uses the first two:

    record FILE ARGUMENT...     runs gputop, and saves a recording of its job
    finish FILE STEPS FOLDER    adds the job's step times from a JSON file, shortens the recording, and cuts it
    cut FILE FOLDER             makes a fixture, in which each traced stretch keeps only a few whole steps
"""

import lzma
import re
import sys
from bisect import bisect_left
from itertools import chain
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gputop.analysis.timeline import Timeline, steady_time
from gputop.cli import main
from gputop.cuda.trace.records import (
    CallRecord,
    DeviceRecord,
    EndRecord,
    KernelRecord,
    Record,
    ShapeRecord,
    StackRecord,
    StartRecord,
    TimedRecord,
)
from gputop.jobs.tracker import JobTracker
from gputop.model import PowerSample, Snapshot
from gputop.why.evidence import TraceSums
from gputop.why.findings import SETTINGS_IN_SOURCE, ProcessSetup
from gputop.why.profile import JobProfile
from gputop.why.sampler import StackSampler
from gputop.why.source_lines import SourceLines
from gputop.why.stacks import Frame, Stretch
from gputop.why.traced import TracedStretch
from gputop.why.tracing import Traces

_RECORDS_IN_A_RECORDING = 30_000
_RECORDS_IN_A_FIXTURE = 1500  # of each stretch, which keeps one step even if that has more
_RESOLUTION_NS = 250
_FOLDERS = {
    rb'"/[^"]*/gpu_jobs': b'"/jobs',
    rb'"/[^"]*/lib/python3': b'"/usr/lib/python3',
    rb'"/[^"]*/gputop/': b'"/src/',
}


class Tick(Struct, tag="tick"):
    snapshot: Snapshot
    job_pids: list[int]
    start: float
    end: float
    power_samples: dict[str, list[PowerSample]]


class Stacks(Struct, tag="stacks"):
    pid: int
    stretch: Stretch


class CpuUse(Struct, tag="cpu"):
    cpu_s: float
    start: float
    end: float


class Traced(Struct, tag="traced"):
    """In a file, each record's times and correlation count from those of the last record of its type."""

    stretches: list[list[Record]]
    since: float
    start: float
    end: float


class Recording(Struct):
    events: list[Tick | Stacks | CpuUse | Traced]
    setup: ProcessSetup | None
    texts: list[tuple[Frame, str]]
    settings: dict[str, Frame]
    step_times: list[float] = []

    def of_type(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def with_each_stretch(self, change):
        def changed(event):
            return replace(event, stretches=list(map(change, event.stretches))) if isinstance(event, Traced) else event

        return replace(self, events=list(map(changed, self.events)))


# --- Files


def save(recording, path, preset=0):
    text = msgspec.json.encode(recording.with_each_stretch(_as_differences))
    for folder, instead in _FOLDERS.items():
        text = re.sub(folder, instead, text)
    Path(path).write_bytes(lzma.compress(text, preset=preset))


def load(path):
    text = lzma.decompress(Path(path).read_bytes())
    return msgspec.json.decode(text, type=Recording).with_each_stretch(_from_differences)


def _as_differences(records):
    last, changed = {}, []
    for record in records:
        if isinstance(record, TimedRecord):
            start, end = record.start // _RESOLUTION_NS, record.end // _RESOLUTION_NS
            last_end, last_correlation = last.get(type(record), (0, 0))
            last[type(record)] = end, record.correlation
            correlation = record.correlation - last_correlation
            record = replace(record, start=start - last_end, end=end - start, correlation=correlation)
        changed.append(record)
    return changed


def _from_differences(records):
    last, changed = {}, []
    for record in records:
        if isinstance(record, TimedRecord):
            last_end, last_correlation = last.get(type(record), (0, 0))
            start = last_end + record.start * _RESOLUTION_NS
            end, correlation = start + record.end * _RESOLUTION_NS, last_correlation + record.correlation
            last[type(record)] = end, correlation
            record = replace(record, start=start, end=end, correlation=correlation)
        changed.append(record)
    return changed


# --- Recording


def record(path, arguments):
    """Returns gputop's exit status."""
    events, snapshots, stretches = [], [], []

    def before(cls, name, note):
        method = getattr(cls, name)

        def noting(*arguments):
            note(*arguments)
            return method(*arguments)

        setattr(cls, name, noting)

    def note_snapshot(_sampler, snapshot, jobs, _covered_s):
        snapshots[:] = [snapshot, [pid for job in jobs for pid in job.pids]]

    def note_traces(_profile, traces):
        events.append(Traced(stretches.copy(), traces.since, traces.start, traces.end))
        stretches.clear()

    before(StackSampler, "add", note_snapshot)
    before(TracedStretch, "__init__", lambda _, records, _backward: stretches.append(records))
    before(JobProfile, "add_tick", lambda _, *tick: events.append(tick_of(*snapshots, *tick)))
    before(JobProfile, "add_stretch", lambda _, member, stretch: events.append(Stacks(member.process.pid, stretch)))
    before(JobProfile, "add_cpu_use", lambda _, *use: events.append(CpuUse(*use)))
    before(JobProfile, "add_traces", note_traces)
    # A job that dies of a signal takes gputop with it, so this can't wait until `main` returns.
    before(JobProfile, "answer", lambda job: save(recording_of(events, job.setup, job.source_lines), path))
    return main(arguments)


def tick_of(snapshot, job_pids, start, end, power_samples):
    plain = Snapshot(**{field: getattr(snapshot, field) for field in Snapshot.__struct_fields__})
    rounded = {
        uuid: [PowerSample(round(each.timestamp, 3), round(each.watts, 1)) for each in samples]
        for uuid, samples in power_samples.items()
    }
    return Tick(plain, job_pids, start, end, rounded)


def recording_of(events, setup, source):
    recording = Recording(
        events, setup, [], {word: at for word in SETTINGS_IN_SOURCE if (at := source.line_with(word))}
    )
    threads = ([each.stretch.main_thread, *each.stretch.other_threads] for each in recording.of_type(Stacks))
    stacks = [span.frames for spans in chain.from_iterable(threads) for span in spans]
    for records in chain.from_iterable(each.stretches for each in recording.of_type(Traced)):
        stacks += [record.frames for record in records if isinstance(record, StackRecord)]
    frames = {Frame(*frame) for frames in stacks for frame in frames} | set(recording.settings.values())
    frames |= {frame._replace(function=frame.function.rpartition("<locals>.")[2]) for frame in frames}
    return replace(recording, texts=[(frame, text) for frame in sorted(frames) if (text := source.text_of(frame))])


# --- Cutting


def make_fixture(file, folder):
    target = Path(folder, Path(file).name.replace(".recording", ""))
    save(cut(load(file), _RECORDS_IN_A_FIXTURE), target, preset=6)


def cut(recording, most_records):
    snapshot = recording.of_type(Tick)[0].snapshot
    to_wall_clock_s = snapshot.timestamp - steady_time(snapshot)  # which is CUPTI's
    steps_ns = [round((at + to_wall_clock_s) * 1e9) for at in recording.step_times]
    return recording.with_each_stretch(lambda records: _whole_steps(records, steps_ns, most_records))


def _whole_steps(records, steps_ns, most_records):
    """Those of the median length. A stretch that fits stays whole, and so does one that holds no whole step."""
    start = next(record for record in records if isinstance(record, StartRecord))
    end = next(record for record in records if isinstance(record, EndRecord))
    calls = sorted(record.start for record in records if isinstance(record, CallRecord))
    # From a step's first call to another's, since a stretch says nothing of the time before its first work.
    firsts = sorted({bisect_left(calls, at) for at in steps_ns if calls and start.time <= at <= calls[-1]})
    if len(records) <= most_records or len(firsts) < 2:
        return _compact(records, start, end, lambda record: True)
    records_in_a_step = (firsts[-1] - firsts[0]) / (len(firsts) - 1) * len(records) / len(calls)
    steps = min(max(int(most_records / records_in_a_step), 1), len(firsts) - 1)
    choices = [(calls[first], calls[last]) for first, last in zip(firsts, firsts[steps:], strict=False)]
    first, last = sorted(choices, key=lambda choice: choice[1] - choice[0])[(len(choices) - 1) // 2]
    made = {each.correlation for each in records if isinstance(each, CallRecord) and first <= each.start < last}
    return _compact(records, replace(start, time=first), EndRecord(last), lambda record: record.correlation in made)


def _compact(records, start, end, is_kept):
    """Only the definitions that are used, each once, and the records of each type together."""
    defined, ids, kept = {}, {}, []

    def new_id(kind, old_id):
        return ids.setdefault(defined[kind, old_id], len(ids))

    for record in records:
        if isinstance(record, StackRecord):
            defined[StackRecord, record.id] = StackRecord(0, tuple(record.frames))
        elif isinstance(record, ShapeRecord):
            defined[ShapeRecord, record.id] = replace(record, id=0)
        elif isinstance(record, TimedRecord) and is_kept(record):
            if isinstance(record, CallRecord):
                record = replace(record, stack=new_id(StackRecord, record.stack))
            elif isinstance(record, KernelRecord):
                record = replace(record, shape=new_id(ShapeRecord, record.shape))
            kept.append(record)
    devices = [record for record in records if isinstance(record, DeviceRecord)]
    definitions = [replace(definition, id=number) for definition, number in ids.items()]
    return [start, *devices, *definitions, *sorted(kept, key=lambda record: type(record).__name__), end]


# --- Replaying


class RecordedSource(SourceLines):
    def __init__(self, texts, settings):
        super().__init__()
        self.text_of, self.line_with = dict(texts).get, settings.get


def replay(recording, with_tracer=True):
    """The answer that today's code gives."""
    pids = {pid for tick in recording.of_type(Tick) for pid in tick.job_pids}
    timeline, tracker = Timeline(), JobTracker(group_of=lambda process: process.pid in pids)
    profile, members = None, {}
    for event in recording.events:
        match event:
            case Tick(snapshot, _, start, end, power_samples):
                tracker.update(snapshot, timeline.advance(snapshot))
                profile = profile or JobProfile(tracker.groups[True], is_whole_job=True)
                profile.add_tick(start, end, power_samples)
                members |= {member.process.pid: member for member in profile.present}
            case Stacks(pid, stretch):
                profile.add_stretch(members[pid], stretch)
            case CpuUse(cpu_s, start, end):
                profile.add_cpu_use(cpu_s, start, end)
            case Traced(stretches, since, start, end) if with_tracer:
                profile.tracing.has_traced = True
                sums = [TraceSums.of(TracedStretch(each, profile.backward)) for each in stretches]
                profile.add_traces(Traces(sums, since, start, end))
    profile.setup, profile.source_lines = recording.setup, RecordedSource(recording.texts, recording.settings)
    return profile.answer()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["record", file, *arguments]:
            sys.exit(record(file, arguments))
        case ["finish", file, steps, folder]:
            whole = replace(load(file), step_times=msgspec.json.decode(Path(steps).read_bytes()))
            save(cut(whole, _RECORDS_IN_A_RECORDING), file, preset=1)
            make_fixture(file, folder)
        case ["cut", file, folder]:
            make_fixture(file, folder)
        case _:
            sys.exit(__doc__)
