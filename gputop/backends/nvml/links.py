"""PCIe and NVLink, as far as the counters have not covered them."""

import time
from functools import partial

from gputop.backends.base import Readings
from gputop.backends.nvml.library import FOREVER, Asker, nv, read_fields

_LINK_COUNT, _NVLINK_TX_KIB, _NVLINK_RX_KIB, _ALL_LINKS = 91, 138, 139, 0xFFFFFFFF
_NVLINK_RATES = ("nvlink.tx_bytes_per_s", "nvlink.rx_bytes_per_s")


class Links:
    def __init__(self, ask: Asker) -> None:
        self._ask = ask
        self._totals: tuple[float, list[float]] | None = None

    def read(self, handle: object, readings: Readings) -> None:
        self._pcie(handle, readings)
        self.nvlink(handle, readings)

    def _pcie(self, handle: object, readings: Readings) -> None:
        ask = self._ask
        readings.set("pcie.generation", ask("pcie gen", lambda: nv.nvmlDeviceGetCurrPcieLinkGeneration(handle), 4.5))
        readings.set("pcie.width", ask("pcie width", lambda: nv.nvmlDeviceGetCurrPcieLinkWidth(handle), 4.5))
        # The byte counters wrap many times a second, so the fallback is this call, which watches for 20 ms.
        for direction, path in enumerate(("pcie.tx_bytes_per_s", "pcie.rx_bytes_per_s")):
            if path not in readings.values:
                kib = ask(path, partial(nv.nvmlDeviceGetPcieThroughput, handle, direction), 0.5)
                readings.set(path, kib if isinstance(kib, str) else kib * 1024)

    def _count(self, handle: object) -> int | str:
        return self._ask("nvlink count", lambda: int(read_fields(handle, _LINK_COUNT)[0]), FOREVER)

    def has_nvlink(self, handle: object) -> bool:
        return self._count(handle) not in (0, "unsupported")

    def nvlink(self, handle: object, readings: Readings) -> None:
        if not self.has_nvlink(handle):
            return
        links = self._count(handle)
        readings.set("nvlink.links", links)
        if isinstance(links, str) or "nvlink.links" not in readings.values:
            readings.set("nvlink", readings.reasons["nvlink.links"])
            return
        up = self._ask("nvlink state", lambda: sum(nv.nvmlDeviceGetNvLinkState(handle, n) for n in range(links)), 30)
        readings.set("nvlink.links_up", up)
        if _NVLINK_RATES[0] not in readings.values:
            for path, rate in zip(_NVLINK_RATES, self._rates(handle), strict=True):
                readings.set(path, rate)

    def _rates(self, handle: object) -> list[int | str]:
        fields = ((_NVLINK_TX_KIB, _ALL_LINKS), (_NVLINK_RX_KIB, _ALL_LINKS))
        totals, now = self._ask("nvlink totals", lambda: read_fields(handle, *fields)), time.monotonic()
        before, self._totals = self._totals, None if isinstance(totals, str) else (now, totals)
        if isinstance(totals, str):
            return [totals] * 2
        if before is None or now == before[0]:
            return ["warming_up"] * 2
        return [round((new - old) * 1024 / (now - before[0])) for new, old in zip(totals, before[1], strict=True)]
