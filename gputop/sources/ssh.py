"""Several hosts as one source. Each tick has one snapshot of each, so a slow host never holds up the others."""

import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from gputop.errors import GputopError, UsageError
from gputop.model import Snapshot
from gputop.sampler.config import SamplerConfig
from gputop.sources.remote import Remote
from gputop.sources.source import Source

# ssh hands names on to a ProxyCommand's shell, so they are held to what names, users and ssh:// addresses need.
_TARGET = re.compile(r"(?!-|.*[@/]-)[\w.@:%/+\[\]-]{1,255}")
_GRACE = 0.25  # of an interval, for a snapshot that is due at about the same time as the tick
_GLANCE_S = 0.5


def _command_line(program: str, config: SamplerConfig) -> str:
    words = f"--json --stream --interval {config.interval_s:g} --driver-timeout {config.timeout_s:g}"
    return f"{program} {words}" + " --no-counters" * (not config.counters) + " --redact" * config.redact


class Ssh(Source):
    def __init__(self, targets: Sequence[str], program: str, config: SamplerConfig, patience_s: float = 0.0) -> None:
        """The first tick waits `patience_s` for all hosts. With none, a host's news brings the next tick forward."""
        for target in targets:
            if not _TARGET.fullmatch(target):
                raise UsageError(f"--ssh {target!r} is not a host, user@host or ssh://user@host:port")
        if not shutil.which("ssh"):
            raise GputopError("--ssh needs OpenSSH's client, `ssh`, on the PATH", "no_ssh")
        self._interval_s, self._patience_s = config.interval_s, patience_s
        self._changed, self._closed = threading.Condition(), False
        command = _command_line(program, config)
        self._remotes = [Remote(target, command, config, self._notify) for target in dict.fromkeys(targets)]
        self.hosts_count = len(self._remotes)
        self._connect()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _connect(self) -> None:
        with self._changed:
            for remote in () if self._closed else self._remotes:
                remote.connect()

    def _wait(self, seconds: float, done: Callable[[], bool] = lambda: False) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._closed or done(), max(seconds, 0))

    def __iter__(self) -> Iterator[Snapshot]:
        remotes = self._remotes
        self._wait(self._patience_s or _GLANCE_S, lambda: all(remote.has_news for remote in remotes))
        due = time.monotonic()
        while not self._closed:
            yield from [remote.snapshot() for remote in remotes]
            self._connect()
            now = time.monotonic()
            due = (due if 0 <= now - due < self._interval_s else now) + self._interval_s  # no ticks to catch up
            self._wait(min(_GLANCE_S, due - now))
            if not self._wait(due - time.monotonic(), self._worth_a_tick):
                self._wait(_GRACE * self._interval_s, lambda: all(each.has_news for each in remotes if each.is_up))

    def _worth_a_tick(self) -> bool:
        slow_ticks = not self._patience_s and self._interval_s > 2
        return slow_ticks and any(remote.has_news and not remote.is_up for remote in self._remotes)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for remote in self._remotes:
                remote.close()
            self._changed.notify_all()
