"""Reads PCIe and NVLink: their state, and the rates that the source of counters has not supplied."""

import time
from functools import partial
from typing import NamedTuple

from gputop.backends.nvml.calls import EVERY_FIVE_S, FOREVER, Caller, read_fields
from gputop.backends.nvml.library import nv
from gputop.backends.readings import Readings
from gputop.model import Unknown
from gputop.units import KIB

_PCIE_DIRECTIONS = {"pcie.tx_bytes_per_s": 0, "pcie.rx_bytes_per_s": 1}  # nvmlPcieUtilCounter_t
_KEEP_PCIE_RATE_S = 0.5
_KEEP_NVLINK_STATE_S = 30.0

_LINK_COUNT_FIELD = 91
_NVLINK_TX_KIB_FIELD = 138
_NVLINK_RX_KIB_FIELD = 139
_ALL_LINKS = 0xFFFFFFFF


class _NvLinkTotals(NamedTuple):
    tx_kib: float
    rx_kib: float
    read_at: float


class Links:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._last_totals: _NvLinkTotals | Unknown = Unknown.WARMING_UP

    def read(self, handle: object, readings: Readings) -> None:
        self._read_pcie(handle, readings)
        self.read_nvlink(handle, readings)

    def has_nvlink(self, handle: object) -> bool:
        """Also true where the count fails for a passing reason."""
        return self._nvlink_count(handle) not in (0, Unknown.UNSUPPORTED)

    def read_nvlink(self, handle: object, readings: Readings) -> None:
        if not self.has_nvlink(handle):
            return
        readings.set("nvlink.links", self._nvlink_count(handle))
        count = readings.values.get("nvlink.links")
        if count is None:
            readings.set("nvlink", readings.reasons["nvlink.links"])
            return
        links_up = self._caller.call("nvlink state", lambda: _count_links_up(handle, count), _KEEP_NVLINK_STATE_S)
        readings.set("nvlink.links_up", links_up)
        if "nvlink.tx_bytes_per_s" not in readings.values:
            tx, rx = self._nvlink_rates(handle)
            readings.set("nvlink.tx_bytes_per_s", tx)
            readings.set("nvlink.rx_bytes_per_s", rx)

    def _read_pcie(self, handle: object, readings: Readings) -> None:
        call = self._caller.call
        generation = call("pcie gen", lambda: nv.nvmlDeviceGetCurrPcieLinkGeneration(handle), EVERY_FIVE_S)
        readings.set("pcie.generation", generation)
        readings.set("pcie.width", call("pcie width", lambda: nv.nvmlDeviceGetCurrPcieLinkWidth(handle), EVERY_FIVE_S))
        for path, direction in _PCIE_DIRECTIONS.items():
            if path not in readings.values:
                readings.set(path, call(path, partial(_pcie_bytes_per_s, handle, direction), _KEEP_PCIE_RATE_S))

    def _nvlink_count(self, handle: object) -> int | Unknown:
        return self._caller.call("nvlink count", lambda: int(read_fields(handle, _LINK_COUNT_FIELD)[0]), FOREVER)

    def _nvlink_rates(self, handle: object) -> tuple[int | Unknown, int | Unknown]:
        """Bytes a second sent and received, since the last call."""
        before = self._last_totals
        totals = self._caller.call("nvlink totals", lambda: _nvlink_totals(handle))
        self._last_totals = totals
        if isinstance(totals, Unknown):
            return totals, totals
        if isinstance(before, Unknown) or totals.read_at == before.read_at:
            return Unknown.WARMING_UP, Unknown.WARMING_UP
        seconds = totals.read_at - before.read_at
        tx = round((totals.tx_kib - before.tx_kib) * KIB / seconds)
        rx = round((totals.rx_kib - before.rx_kib) * KIB / seconds)
        return tx, rx


def _pcie_bytes_per_s(handle: object, direction: int) -> int:
    """This call blocks for 20 ms while it watches. The byte counters are no way out: they wrap many times a second."""
    kib_per_s: int = nv.nvmlDeviceGetPcieThroughput(handle, direction)
    return kib_per_s * KIB


def _count_links_up(handle: object, count: int) -> int:
    return sum(nv.nvmlDeviceGetNvLinkState(handle, link) for link in range(count))


def _nvlink_totals(handle: object) -> _NvLinkTotals:
    tx_kib, rx_kib = read_fields(handle, (_NVLINK_TX_KIB_FIELD, _ALL_LINKS), (_NVLINK_RX_KIB_FIELD, _ALL_LINKS))
    return _NvLinkTotals(tx_kib, rx_kib, time.monotonic())
