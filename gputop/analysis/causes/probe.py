"""What the analysis may ask for beyond a GPU's readings. Each answer costs time, so it asks only when it must."""

from collections.abc import Sequence

from gputop.host.activity.model import JobReading
from gputop.model import PowerSample


class Probe:
    """This one knows nothing. The sampler's subclass reads the machine, and may also have no answer in time."""

    def read_job(self, pid: int) -> JobReading | None:
        return None

    def runs_an_event_loop(self, pid: int) -> bool:
        """Watches its main thread for some hundredths of a second, where `read_job` looks at it only once."""
        return False

    def framework_of(self, pid: int) -> str | None:
        return None

    def power_samples(self, gpu_index: int) -> Sequence[PowerSample]:
        """Those of the last few seconds, oldest first."""
        return ()
