"""Collects the counters once a tick for all GPUs, on a thread of its own, so that they can't stall NVML."""

import logging
import threading
import time

from gputop.backends.windows import pdh
from gputop.backends.windows.adapters import Adapter, list_adapters
from gputop.backends.windows.pdh import Query, Sample
from gputop.call_thread import Call, CallThread
from gputop.model import Unknown

logger = logging.getLogger(__name__)

_OPEN_TIMEOUT_S = 2.0  # the first query loads every provider of counters
_COLLECT_TIMEOUT_S = 1.0
_MIN_WINDOW_S = 0.1
_REUSE_SAMPLE_S = 0.5
_RENEW_QUERY_S = 10.0
_RENEW_FAILED_QUERY_S = 0.5

_ADAPTER_COUNTERS = {pdh.ADAPTER_DEDICATED, pdh.ADAPTER_SHARED}
_WORKING_PCT = 1.0


class CounterReader:
    def __init__(self) -> None:
        self.adapters: list[Adapter] = []
        self._counted_luids: set[int] | None = None
        """The adapters that the counters last knew."""
        self._dropouts = _Dropouts()
        self._has_failed = False
        self._lock = threading.Lock()
        self._thread = CallThread()
        self._opening = self._thread.submit(self._open)
        self._collection: Call[Sample] | None = None
        self._served: set[object] = set()
        """The devices that have had the latest collection."""

    def adapters_at(self, vendor: str, address: str | None) -> list[Adapter]:
        return [adapter for adapter in self.adapters if (adapter.vendor, adapter.address) == (vendor, address)]

    def sample(self, device: object) -> Sample:
        """The counters since this device's last call."""
        with self._lock:
            now = time.monotonic()
            collection = self._collection_for(device, now)
            deadline = max(collection.asked_at + _COLLECT_TIMEOUT_S, self._opening.asked_at + _OPEN_TIMEOUT_S)
            if not collection.wait(deadline - now):
                return Sample.failed(Unknown.TIMEOUT if self._opening.ended_at else Unknown.WARMING_UP)
        try:
            return collection.result()
        except Exception as error:
            logger.debug("GPU counters: %r", error)
            return Sample.failed(Unknown.ERROR)

    def _collection_for(self, device: object, now: float) -> Call[Sample]:
        if self._collection is None or self._is_stale(self._collection, device, now):
            self._collection = self._thread.submit(self._collect)
            self._thread.submit(self._renew)
            self._served = set()
        self._served.add(device)
        return self._collection

    def _is_stale(self, collection: Call[Sample], device: object, now: float) -> bool:
        if collection.ended_at is None:
            return False
        return device in self._served or now - collection.ended_at > _REUSE_SAMPLE_S

    # The methods from here on run on the reader's own thread.

    def _open(self) -> None:
        self._query = Query()
        self._opened_at = time.monotonic()

    def _renew(self) -> None:
        """A new query now and then finds counters that have come back, and instances that an old one may miss.

        After a failure it comes at once. That mends a lasting one, and a passing one loses nothing by it, since the
        new query's first window ends with the next tick.
        """
        if time.monotonic() - self._opened_at >= (_RENEW_FAILED_QUERY_S if self._has_failed else _RENEW_QUERY_S):
            old = self._query
            self._open()
            old.close()

    def _collect(self) -> Sample:
        time.sleep(max(self._opened_at + _MIN_WINDOW_S - time.monotonic(), 0))
        sample = self._query.collect()
        self._dropouts.mark(sample)
        self._has_failed = Unknown.ERROR in sample.reasons.values()
        if luids := sample.luids():
            if self._have_adapters_changed(luids):
                self.adapters = list_adapters() or self.adapters
            self._counted_luids = luids
        return sample

    def _have_adapters_changed(self, luids: set[int]) -> bool:
        """They do when a driver restarts, or a GPU comes or goes."""
        if self._counted_luids is None:
            return any(adapter.luid not in luids for adapter in self.adapters)
        return luids != self._counted_luids


class _Dropouts:
    """Notices what has dropped out of a collection. PDH says the same for "there is none" as for "none this time"."""

    def __init__(self) -> None:
        self._ever_answered: set[pdh.Counter] = set()
        self._last_answered: set[pdh.Counter] = set()
        """The counters that had instances in the last collection."""
        self._working: set[pdh.Instance] = set()

    def mark(self, sample: pdh.Sample) -> None:
        """Give a reason to each counter whose silence is a failure, so that it can't pass for 0 or for no processes."""
        answered = {counter for counter, by_luid in sample.items.items() if by_luid}
        for counter in self._ever_answered - answered:
            reason = sample.reasons.get(counter)
            if reason is None and self._may_be_empty(counter, answered):
                continue
            if reason is not Unknown.DENIED:
                sample.reasons[counter] = Unknown.ERROR
        self._ever_answered |= answered
        self._last_answered = answered
        self._mark_interrupted(sample)

    def _may_be_empty(self, counter: pdh.Counter, answered: set[pdh.Counter]) -> bool:
        """Adapters always have instances. That no process has one is believed the second time that all agree on it."""
        return answered == _ADAPTER_COUNTERS and counter not in self._last_answered

    def _mark_interrupted(self, sample: pdh.Sample) -> None:
        """A load has no value when its counter steps back. So has a new one, but the sums can do without that."""
        loads = [item for items in sample.items.get(pdh.ENGINE_LOAD, {}).values() for item in items]
        sample.interrupted = {instance for instance, load in loads if load is None and instance in self._working}
        working = {instance for instance, load in loads if load is not None and load >= _WORKING_PCT}
        self._working = working | sample.interrupted
