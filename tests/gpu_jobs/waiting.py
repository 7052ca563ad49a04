"""Starts several jobs at once, and lets them run one by one. Their imports take longer than a look."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.gpu_jobs.known import JOBS

FOLDER = Path(__file__).resolve().parent
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "4")


class Job:
    """A job of known.py, of slow_jobs.py or of `file`, which waits to be let go.

    `prefix` is a command to run it under, such as `gputop run --`. It runs in this folder, so give it absolute paths.
    """

    def __init__(self, name, *arguments, file=None, prefix=(), stderr=None):
        file = file or (JOBS[name].file if name in JOBS else "slow_jobs.py")
        launcher = TORCHRUN if name == "stuck_rank" else ()
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # for a command without a folder
        modules = os.pathsep.join(filter(None, [str(FOLDER.parents[1]), os.environ.get("PYTHONPATH")]))
        self._process = subprocess.Popen(
            [*prefix, Path(sys.executable).name, *launcher, file, name, *arguments],
            cwd=FOLDER,
            env=os.environ | {"JOB_WAITS": "1", "PATH": path, "PYTHONPATH": modules},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )
        self.pid = self._process.pid  # the prefix's, if there is one
        self.own_pids = []  # the script's, one for each rank
        self.step_times = []  # by time.monotonic
        self.printed = []  # its other lines
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def steps(self):
        return len(self.step_times)

    def steps_per_s(self, since=0.0):
        """None with fewer than two steps."""
        times = [each for each in self.step_times if each >= since]
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None

    def _read(self):
        with self._process.stdout as lines:
            for line in lines:
                if line.startswith("ready "):
                    self.own_pids.append(int(line.split()[1]))
                    continue
                try:
                    self.step_times.append(float(line))
                except ValueError:
                    self.printed.append(line)

    def _wait_for(self, items, count, timeout_s):
        deadline = time.monotonic() + timeout_s
        while len(items) < count:
            self._reader.join(0.005)
            is_running = self._reader.is_alive() and self._process.poll() is None
            assert is_running or len(items) >= count, "the job has ended"
            assert time.monotonic() < deadline, "the job is late"

    def wait_until_ready(self, timeout_s=300):
        """Until its imports are done."""
        self._wait_for(self.own_pids, 1, timeout_s)

    def wait_for_steps(self, count, timeout_s=300):
        self._wait_for(self.step_times, count, timeout_s)

    def let_go(self):
        self._process.stdin.close()

    @contextmanager
    def running(self, timeout_s=300):
        """From its first step on. What `end` hasn't ended is then killed."""
        try:
            self.let_go()
            self.wait_for_steps(1, timeout_s)
            yield self
        finally:
            self.kill()

    def ask_to_end(self):
        for pid in self.own_pids if self._process.poll() is None else ():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGWINCH)

    def end(self, timeout_s=30):
        """Has the job exit after its next step, so that a prefix can report. Returns the exit code."""
        self.ask_to_end()
        return self.wait(timeout_s)

    def wait(self, timeout_s):
        code = self._process.wait(timeout_s)
        self._reader.join(1)
        return code

    def kill(self):
        if self._process.poll() is None:
            for process in (*psutil.Process(self.pid).children(recursive=True), self._process):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()
        self._process.stdin.close()


@contextmanager
def waiting_jobs(*names, **options):
    """A name may have arguments, as in "item_loop --mended". The options are those of `Job`."""
    with ExitStack() as stack:
        jobs = {}
        for name in names:
            jobs[name] = Job(*name.split(), **options)
            stack.callback(jobs[name].kill)
        yield jobs
