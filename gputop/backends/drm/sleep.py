"""Leaving a card asleep, and letting it fall asleep."""

import time

from gputop.backends.drm import Card, entries
from gputop.backends.drm.files import text

IDLE_S = 3.0
MARGIN_S = 1.5
RETRY_S = 60.0


class Sleep:
    """Every look at a card's sensors restarts its countdown to sleep. So an idle card that is known to sleep is left
    alone for one countdown; if it stays awake even so, something else is the cause, and it is watched again.
    """

    def __init__(self, card: Card) -> None:
        self._card, self._power = card, f"{card.device}/power"
        self._rest_at: float | None = None
        self._rest_until, self._memory = 0.0, ""

    def asleep(self) -> bool:
        if text(f"{self._power}/runtime_status") not in ("suspended", "suspending"):
            return False
        self._rest_at, self._rest_until = None, 0.0
        return True

    def resting(self) -> bool:
        """amdgpu tells its memory use without stirring, so there a new job ends the rest at once."""
        if time.monotonic() >= self._rest_until or self._memory_now() != self._memory:
            self._rest_until = 0.0
        return bool(self._rest_until)

    def note(self, idle: bool) -> None:
        """After each reading."""
        now = time.monotonic()
        if not idle:
            self._rest_at = None
        elif self._rest_at is None:
            self._rest_at = now + IDLE_S
        elif now >= self._rest_at:
            self._rest_at, delay_ms = now + RETRY_S, text(f"{self._power}/autosuspend_delay_ms")
            if delay_ms.isdecimal() and int(delay_ms) <= 15_000 and self._could_sleep():
                self._rest_until, self._memory = now + int(delay_ms) / 1000 + MARGIN_S, self._memory_now()

    def _could_sleep(self) -> bool:
        has_slept = text(f"{self._power}/runtime_suspended_time") not in ("", "0")
        screens = (name for name in entries(self._card.path) if name.startswith("card"))
        lit = any(text(f"{self._card.path}/{name}/enabled") == "enabled" for name in screens)
        return has_slept and not lit and text(f"{self._power}/control") == "auto"

    def _memory_now(self) -> str:
        return text(f"{self._card.device}/mem_info_vram_used")
