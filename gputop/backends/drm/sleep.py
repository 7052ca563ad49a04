"""Leaves a sleeping card asleep, and gives an idle one the chance to fall asleep.

Every look at a card's sensors restarts its countdown to sleep. So an idle card that is known to sleep is left alone for
one countdown. If it stays awake even so, something else is the cause, and it is watched again.
"""

import time

from gputop.backends.drm import Card, entries
from gputop.backends.drm.files import text

IDLE_PCT = 1.0
"""A load below this counts as none."""

_IDLE_BEFORE_PAUSE_S = 3.0
_PAUSE_MARGIN_S = 1.5
_BETWEEN_PAUSES_S = 60.0
_LONGEST_COUNTDOWN_MS = 15_000


class Sleep:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._power = f"{card.device}/power"
        self._next_pause_at: float | None = None
        self._paused_until = 0.0
        self._memory_at_pause = ""

    def is_asleep(self) -> bool:
        if text(f"{self._power}/runtime_status") not in ("suspended", "suspending"):
            return False
        self._next_pause_at = None
        self._paused_until = 0.0
        return True

    def is_left_alone(self) -> bool:
        """amdgpu tells its memory use without stirring, so there a new job ends the pause at once."""
        if time.monotonic() < self._paused_until and self._memory_used() == self._memory_at_pause:
            return True
        self._paused_until = 0.0
        return False

    def note_reading(self, idle: bool) -> None:
        now = time.monotonic()
        if not idle:
            self._next_pause_at = None
        elif self._next_pause_at is None:
            self._next_pause_at = now + _IDLE_BEFORE_PAUSE_S
        elif now >= self._next_pause_at:
            self._next_pause_at = now + _BETWEEN_PAUSES_S
            self._pause_if_useful(now)

    def _pause_if_useful(self, now: float) -> None:
        countdown_ms = text(f"{self._power}/autosuspend_delay_ms")
        if countdown_ms.isdecimal() and int(countdown_ms) <= _LONGEST_COUNTDOWN_MS and self._could_sleep():
            self._paused_until = now + int(countdown_ms) / 1000 + _PAUSE_MARGIN_S
            self._memory_at_pause = self._memory_used()

    def _could_sleep(self) -> bool:
        has_slept = text(f"{self._power}/runtime_suspended_time") not in ("", "0")
        connectors = [name for name in entries(self._card.path) if name.startswith("card")]
        drives_a_screen = any(text(f"{self._card.path}/{name}/enabled") == "enabled" for name in connectors)
        return has_slept and not drives_a_screen and text(f"{self._power}/control") == "auto"

    def _memory_used(self) -> str:
        return text(f"{self._card.device}/mem_info_vram_used")
