"""One collection of the counters for all GPUs of a tick, on a thread of its own, so that it can't stall NVML."""

import logging
import threading
import time

from gputop.backends.windows.adapters import Adapter, list_adapters
from gputop.backends.windows.pdh import Query, Sample
from gputop.call_thread import Call, CallThread

logger = logging.getLogger(__name__)

_FIRST_PATIENCE_S, _PATIENCE_S = 2.0, 1.0  # the first query loads every provider of counters
_MIN_WINDOW_S = 0.1
_SHARED_S = 0.5
RENEW_S = 10.0


class Monitor:
    def __init__(self) -> None:
        self.adapters: list[Adapter] = []
        self._luids: set[int] | None = None
        self._thread, self._lock = CallThread(), threading.Lock()
        self._opening = self._thread.submit(self._open)
        self._collecting: Call[Sample] | None = None
        self._served: set[object] = set()

    def _open(self) -> None:
        self._query, self._opened_at = Query(), time.monotonic()

    def _renew(self) -> None:
        """A new query now and then finds counters that have come back, and instances that an old one may miss."""
        if time.monotonic() - self._opened_at >= RENEW_S:
            old = self._query
            self._open()
            old.close()

    def _collect(self) -> Sample:
        time.sleep(max(self._opened_at + _MIN_WINDOW_S - time.monotonic(), 0))
        sample = self._query.collect()
        luids = {luid for by_adapter in sample.values.values() for luid in by_adapter}
        unknown = self._luids is None and not luids.issuperset(adapter.luid for adapter in self.adapters)
        if luids and (unknown or self._luids not in (None, luids)):  # a driver restarted, or a GPU came or went
            self.adapters = list_adapters() or self.adapters
        self._luids = luids or self._luids
        return sample

    def sample(self, reader: object) -> Sample:
        """The counters since this reader's last call."""
        with self._lock:
            call, now = self._collecting, time.monotonic()
            if call is None or (call.ended_at and (reader in self._served or now - call.ended_at > _SHARED_S)):
                call = self._collecting = self._thread.submit(self._collect)
                self._thread.submit(self._renew)
                self._served = set()
            self._served.add(reader)
            if not call.wait(max(call.asked_at + _PATIENCE_S, self._opening.asked_at + _FIRST_PATIENCE_S) - now):
                return Sample.failed("timeout" if self._opening.ended_at else "warming_up")
        try:
            return call.result()
        except Exception as error:  # ctypes turns a fault inside the library into an OSError
            logger.debug("GPU counters: %r", error)
            return Sample.failed("error")
