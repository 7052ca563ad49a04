"""Everything that the screen shows, and nothing of how."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from gputop.call_thread import Call
from gputop.model import Gpu, Snapshot
from gputop.sources.filters import Filter
from gputop.sources.source import Playback, Source
from gputop.tui import history, series
from gputop.tui.carryover import carried_over
from gputop.tui.history import Track
from gputop.tui.rows import Entry, Key, Row, entries_of, matches, rows_of

if TYPE_CHECKING:
    from gputop.host.relatives import Relatives
    from gputop.tui.ending import Ending

_PROCESSES_TRACKED = 200
_LATE_S = 3.0
_NOTICE_S = 2.5


def clock() -> float:
    """It never steps, and it runs on through a suspend, which so shows as a gap."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.monotonic()


class Card(NamedTuple):
    """A GPU as the screen shows it."""

    host: str
    gpu: Gpu
    track: Track
    now: float
    age_s: float
    """0 while its readings are as fresh as the interval allows."""

    @property
    def key(self) -> Key:
        return (self.host, self.gpu.index)


@dataclass
class State:
    source: Source
    wanted: Filter = field(default_factory=Filter)
    readonly: bool = False
    local: bool = True
    """False where the snapshots come from other hosts."""
    clock: Callable[[], float] = clock

    layout: str = "auto"
    sort: str = "gpu"
    reverse: bool = False
    graph: str = "activity"
    span: str = "2m"
    only_user: str | None = None
    search: str = ""
    searching: bool = False
    paused: bool = False
    page: str | None = None
    """gpu, process, usage or help, in place of the overview."""
    selected_gpu: Key | None = None
    selected_row: Key | None = None
    tagged: set[Key] = field(default_factory=set)
    folded: set[Key] = field(default_factory=set)
    ending: "Ending | None" = None
    relatives: "Call[Relatives] | None" = None
    scroll: dict[str, int] = field(default_factory=lambda: dict.fromkeys(("gpus", "rows", "page"), 0))

    def __post_init__(self) -> None:
        self.whole: dict[str, Snapshot] = {}
        self.shown: dict[str, Snapshot] = {}
        self.hosts: list[str] = []
        self.entries: list[Entry] = []
        self.rows: list[Row] = []
        self.process_tracks: dict[Key, Track] = {}
        self.playback = self.source if isinstance(self.source, Playback) else None
        self.started_at = self.clock()
        self._arrived_at: dict[str, float] = {}
        self._tracks: dict[Key, Track] = {}
        self._rows_outdated = False
        self._notice, self._noticed_at = "", 0.0
        self._resumed_at = self.started_at
        self.sought: float | None = None
        """Where a replay was last sent, until it has arrived."""

    @property
    def notice(self) -> str:
        return self._notice if self.clock() - self._noticed_at < _NOTICE_S else ""

    @notice.setter
    def notice(self, text: str) -> None:
        self._notice, self._noticed_at = text, self.clock()

    def receive(self, whole: Snapshot) -> None:
        host, at = whole.host.name, self.clock()
        if not self.playback:
            self.remember(whole, at)
            if self.paused:
                return
            whole = carried_over(self.whole.get(host, whole), whole, self.is_local)
        self.sought = None
        self.whole[host], self.shown[host], self._arrived_at[host] = whole, self.wanted.apply(whole), at
        if len(self.hosts) < len(self.shown):  # node2 before node10
            self.hosts = sorted(self.shown, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))
        self._rows_outdated = True
        self._remember_processes(self.shown[host], self.now(host))

    def remember(self, snapshot: Snapshot, at: float | None = None) -> None:
        at = snapshot.timestamp if at is None else at
        for gpu in snapshot.gpus:
            if gpu.age_s <= snapshot.interval_s:
                self._track(snapshot, gpu).add(gpu, at, snapshot.interval_s)

    def _track(self, snapshot: Snapshot, gpu: Gpu) -> Track:
        key = (snapshot.host.name, gpu.index)
        if track := self._tracks.get(key):
            return track
        tiers = history.for_replay(len(snapshot.gpus) * self.source.hosts_count) if self.playback else history.LIVE
        return self._tracks.setdefault(key, Track(series.OF_A_GPU, tiers))

    def _remember_processes(self, snapshot: Snapshot, at: float) -> None:
        """The first so many, and the selected one."""
        before = self.process_tracks
        tracks = {key: track for key, track in before.items() if key[0] != snapshot.host.name}
        for entry in entries_of([snapshot]):
            if (key := entry.key) in before or len(tracks) < _PROCESSES_TRACKED or key == self.selected_row:
                known = before.get(key)
                tracks[key] = known if known and known.end <= at else Track(series.OF_A_PROCESS, history.SHORT)
                tracks[key].add(entry.process, at, snapshot.interval_s)
        self.process_tracks = tracks

    def now(self, host: str) -> float:
        """Where this host's graphs end."""
        if self.playback:
            return self.shown[host].timestamp
        return self.clock() if self.silent_s(host) else self._arrived_at[host]

    def silent_s(self, host: str) -> float:
        """How long nothing has come from a host, once that is longer than it should be."""
        now, arrived_at = self.clock(), self._arrived_at[host]
        overdue = now - max(arrived_at, self._resumed_at) > self.shown[host].interval_s * 1.5 + _LATE_S
        return now - arrived_at if overdue and not (self.playback or self.paused) else 0.0

    @property
    def several_hosts(self) -> bool:
        return len(self.shown) > 1 or self.source.hosts_count > 1

    def cards(self, host: str | None = None) -> Iterator[Card]:
        for name in self.hosts if host is None else [host]:
            snapshot, now = self.shown[name], self.now(name)
            silent_s = self.silent_s(name)
            for gpu in snapshot.gpus:
                late = gpu.status == "ok" and (silent_s or gpu.age_s >= 1)
                yield Card(name, gpu, self._track(snapshot, gpu), now, gpu.age_s + silent_s if late else 0.0)

    def update_rows(self, force: bool = False) -> None:
        if not (force or self._rows_outdated):
            return
        self._rows_outdated = False
        entries = self.entries = entries_of(self.shown[host] for host in self.hosts)
        if self.only_user:
            entries = [entry for entry in entries if entry.process.user == self.only_user]
        if self.search:
            entries = [entry for entry in entries if matches(entry, self.search)]
        self.rows = rows_of(entries, self.sort, self.reverse, self.folded)
        if self.tagged or self.folded:
            alive = {key for entry in self.entries for key in (entry.key, entry.job_key)}
            if self.tagged and not self.tagged & alive:  # or `x` would fall to whatever the cursor is on
                self.selected_row, self.notice = None, "The tagged processes have ended."
            self.tagged, self.folded = self.tagged & alive, self.folded & alive

    def row_index(self) -> int | None:
        if self.selected_row is None:
            return None
        return next((index for index, row in enumerate(self.rows) if row.key == self.selected_row), None)

    def row(self) -> Row | None:
        index = self.row_index()
        return None if index is None else self.rows[index]

    @property
    def is_local(self) -> bool:
        """Whether its PIDs are this machine's, now."""
        return not self.playback and all(snapshot.source == "live" for snapshot in self.shown.values()) and self.local

    @property
    def is_narrowed(self) -> bool:
        return bool(self.search or self.only_user or self.tagged)

    @property
    def offers_demo(self) -> bool:
        return self.is_local and bool(self.shown) and not any(snapshot.gpus for snapshot in self.whole.values())

    def tagged_rows(self) -> list[Row]:
        """Also those that a filter or a fold now hides."""
        return [row for row in rows_of(self.entries, self.sort, self.reverse, ()) if row.key in self.tagged]

    def set_paused(self, paused: bool) -> None:
        self.paused, self._resumed_at = paused, self.clock()
        self.source.set_paused(paused)
