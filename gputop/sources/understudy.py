"""Tries NVIDIA's driver again while a sampler that failed to start it goes on reading other vendors' GPUs."""

from gputop.backoff import Backoff
from gputop.codec import decode
from gputop.errors import GputopError
from gputop.sampler.config import SamplerConfig
from gputop.sources.sampler_process import SamplerProcess

_LONGEST_WAIT_S = 120.0  # each try starts Python, and a laptop may keep its NVIDIA driver unloaded for good


class Understudy:
    """Only a new process can load a driver anew, so it is a second sampler, which takes over if it does better."""

    def __init__(self, config: SamplerConfig) -> None:
        self._config = config._replace(first_window_s=0.0, waits_for_nvidia=True)
        self._backoff = Backoff()
        self._child: SamplerProcess | None = None
        self._stopped_child: SamplerProcess | None = None

    def poll(self) -> SamplerProcess | None:
        """It never waits. It gives a sampler whose drivers have all started, once there is one."""
        try:
            if self._child is None:
                self._start_if_due()
                return None
            if not self._child.has_news_within(0):
                return None
            line = self._child.receive(0)
            if line and all(error.gpu is not None for error in decode(line).errors):
                child, self._child = self._child, None
                return child
        except GputopError:
            pass  # the sampler in charge already reports that the driver fails
        self.stop()
        self._backoff.postpone(longest_s=_LONGEST_WAIT_S)
        return None

    def stop(self) -> None:
        if self._child:
            self._child.stop()
            self._stopped_child, self._child = self._child, None

    def _start_if_due(self) -> None:
        is_stuck = self._stopped_child is not None and self._stopped_child.alive
        if self._backoff.is_due and not is_stuck:
            self._child = SamplerProcess(self._config)
