"""A GPU that is always busy and moves nothing: what a deadlock looks like."""

from gputop import units
from gputop.analysis import thresholds as limit
from gputop.analysis.reading import Reading
from gputop.model import GpuWarning


class HangTracker:
    def __init__(self) -> None:
        self._spinning_s, self._readings = 0.0, 0
        self._usual_watts: float | None = None
        self._was_odd = False

    def update(self, now: Reading) -> GpuWarning | None:
        memory = max((value for value in (now.dram, now.memory_controller) if value is not None), default=None)
        traffic, usual = max(now.pcie or 0, now.nvlink or 0), self._usual_watts or now.watts
        quiet = (
            (now.util or 0) >= limit.HUNG_UTIL_PCT
            and memory is not None
            and max(memory, now.tensor or 0, now.video or 0) <= limit.HUNG_UNIT_PCT
            and traffic < limit.COPY_BYTES_PER_S
            and (now.power_pct or 0) < limit.FULL_POWER_PCT  # waiting doesn't draw that much
        )
        swing = abs(now.watts / usual - 1) if usual and now.watts else 0.0
        odd = traffic > limit.HUNG_BYTES_PER_S or swing > limit.HUNG_POWER_SWING
        # One slightly odd reading is noise, such as another monitor starting. Two running are life.
        if not quiet or swing > 2 * limit.HUNG_POWER_SWING or (odd and self._was_odd):
            self._spinning_s, self._readings, self._usual_watts, self._was_odd = 0.0, 0, now.watts, False
            return None
        self._spinning_s, self._readings, self._was_odd = self._spinning_s + now.seconds, self._readings + 1, odd
        # The usual draw follows slowly, so that warming up is no swing.
        self._usual_watts = usual * 0.9 + now.watts * 0.1 if usual and now.watts else usual
        if self._spinning_s < limit.HUNG_S or self._readings < 3:
            return None
        watched = {"tensor": now.tensor, "memory": memory, "NVLink": now.nvlink, "PCIe": now.pcie}
        *others, last = (name for name, value in watched.items() if value is not None)
        listed = " or ".join(filter(None, (", ".join(others), last)))
        power = "" if now.watts is None else f" at a flat {now.watts:.0f} W"
        text = f"Possibly hung: busy for {units.duration(self._spinning_s)}{power}, with almost no {listed} traffic."
        return GpuWarning("possibly_hung", text)
