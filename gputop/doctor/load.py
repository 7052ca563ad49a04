"""`gputop doctor --load`: runs the generator's loads on all free GPUs, and keeps what each card did."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from gputop.analysis.holders import is_job
from gputop.analysis.no_readings import why_silent
from gputop.call_thread import CallThread
from gputop.cuda.driver import CudaDevice, CudaError
from gputop.cuda.load import patterns
from gputop.cuda.load.context import Unavailable
from gputop.cuda.load.generator import Generator
from gputop.cuda.load.patterns import FROM_GPU, TO_GPU, Chip, Load
from gputop.cuda.load.runner import Progress
from gputop.cuda.load.targets import survey, why_not_free
from gputop.errors import GputopError
from gputop.model import Gpu, Snapshot
from gputop.pick.claims import claim
from gputop.sampler.config import SamplerConfig
from gputop.sources.live import Live

_INTERVAL_S = 0.25
_SILENCE_S = 8.0  # a loaded driver may be slow for a moment
_CUDA_TIMEOUT_S = 30.0  # making a context and compiling the kernels take a second or two for each GPU


class SpeedStage(NamedTuple):
    figure: str
    load: Callable[[Chip], Load]
    seconds: float
    takes_turns: bool = False
    """Whether the cards share its time. They share the way to the host too, and would slow each other's copies."""


STAGES = (
    SpeedStage("tensor", patterns.tensor, 12),
    SpeedStage("dram", lambda chip: patterns.DRAM, 9),
    SpeedStage("to_gpu", lambda chip: patterns.copy(TO_GPU), 3, takes_turns=True),
    SpeedStage("from_gpu", lambda chip: patterns.copy(FROM_GPU), 3, takes_turns=True),
)


@dataclass
class SpeedTrial:
    """What happened to one GPU."""

    before: Gpu
    skip_reason: str | None = None
    """Why it was not loaded, or not to the end."""
    failure: str | None = None
    is_stuck: bool = False
    """A call to CUDA has not returned, and Python would wait for it at its exit."""
    chip: Chip | None = None
    rates: dict[str, float] = field(default_factory=dict)
    """By the figure, in FLOP or bytes a second, as the load itself counted them."""
    readings: dict[str, list[Gpu]] = field(default_factory=dict)
    """By the figure, and under `after` the one from when all was over."""

    @property
    def is_active(self) -> bool:
        return self.skip_reason is None and self.failure is None


class _LoadedGpu:
    """Its calls to CUDA are made on a thread of its own, since a sick card may never answer."""

    def __init__(self, trial: SpeedTrial, device: CudaDevice) -> None:
        self.trial = trial
        self.thread = CallThread()
        self._device = device
        self._generator: Generator | None = None

    def start(self, stage: SpeedStage) -> None:
        self._generator = self._generator or Generator(self._device)
        self.trial.chip = self._generator.chip
        self._generator.prepare(stage.load(self._generator.chip))
        self._generator.start()

    def stop(self, stage: SpeedStage) -> None:
        if self._generator and (rate := self._generator.stop().rate):
            self.trial.rates[stage.figure] = rate

    def note(self, stage: SpeedStage, snapshot: Snapshot) -> None:
        gpu = _same_gpu(self.trial.before, snapshot)
        if gpu is None or gpu.status == "lost" or gpu.age_s > _SILENCE_S:
            self.trial.failure = f"It stopped answering under load. {why_silent(gpu) if gpu else ''}".strip()
        elif sum(map(is_job, gpu.processes or ())) > 1:
            self.trial.skip_reason = "a job arrived during the load"
        if gpu:
            self.trial.readings.setdefault(stage.figure, []).append(gpu)
        if not self.trial.is_active:
            self.close()

    def close(self) -> None:
        generator, self._generator = self._generator, None
        if generator:
            generator.close()


def load_free_gpus(words: Sequence[str], config: SamplerConfig) -> list[SpeedTrial]:
    """`words` are those of --gpu. Raises GputopError if CUDA can't be used at all."""
    config = config._replace(interval_s=_INTERVAL_S, counters="off")
    opening = CallThread().submit(partial(survey, words or ["all"], config))
    if not opening.wait(2 * _CUDA_TIMEOUT_S):
        raise GputopError(f"CUDA did not start within {2 * _CUDA_TIMEOUT_S:.0f} s")
    gpus, devices = opening.result()
    trials = [SpeedTrial(gpu, skip_reason=why_not_free(gpu, devices)) for gpu in gpus]
    with ExitStack() as stack:
        cards = []
        for trial in filter(lambda trial: trial.is_active, trials):
            if lock := claim(trial.before.uuid):
                stack.enter_context(lock)
                cards.append(_LoadedGpu(trial, devices[trial.before.uuid]))
                stack.callback(cards[-1].close)
            else:
                trial.skip_reason = "another gputop has claimed it, as `pick` does for a job"
        if cards:
            progress = stack.enter_context(closing(Progress(sum(stage.seconds for stage in STAGES))))
            _run_stages(cards, iter(stack.enter_context(Live(config))), progress)
    if cards:
        _read_afterwards([card.trial for card in cards], config)
    return trials


def _run_stages(cards: Sequence[_LoadedGpu], snapshots: Iterator[Snapshot], progress: Progress) -> None:
    done_s = 0.0
    for stage in STAGES:
        turns = [[card] for card in cards] if stage.takes_turns else [cards]
        seconds = stage.seconds / len(turns)
        for turn in turns:
            running = _on_each(turn, partial(_LoadedGpu.start, stage=stage))
            started = time.monotonic()
            while running and time.monotonic() < started + seconds:
                progress.show(done_s + time.monotonic() - started)
                snapshot = next(snapshots)
                for card in running:
                    card.note(stage, snapshot)
                running = [card for card in running if card.trial.is_active]
            _on_each(running, partial(_LoadedGpu.stop, stage=stage))
            done_s += seconds


def _on_each(cards: Sequence[_LoadedGpu], action: Callable[[_LoadedGpu], None]) -> list[_LoadedGpu]:
    """All at once. Returns those on which it worked."""
    calls = [(card, card.thread.submit(partial(action, card))) for card in cards if card.trial.is_active]
    deadline = time.monotonic() + _CUDA_TIMEOUT_S
    succeeded = []
    for card, call in calls:
        try:
            if call.wait(deadline - time.monotonic()):
                call.result()
                succeeded.append(card)
            else:
                card.trial.failure = f"CUDA gave no answer for {_CUDA_TIMEOUT_S:.0f} s."
                card.trial.is_stuck = True
        except Unavailable:
            pass  # as on a card without tensor cores, where that figure stays unknown
        except GputopError as error:
            if isinstance(error, CudaError) and error.name == "CUDA_ERROR_OUT_OF_MEMORY":
                card.trial.skip_reason = "too little memory is free"
            else:
                card.trial.failure = f"{error}."
    return succeeded


def _read_afterwards(trials: Sequence[SpeedTrial], config: SamplerConfig) -> None:
    """With a new sampler, since a running one reads the errors and the health only now and then."""
    with Live(config) as live:
        snapshot = next(iter(live))
    for trial in trials:
        if gpu := _same_gpu(trial.before, snapshot):
            trial.readings["after"] = [gpu]
        if trial.is_active and (gpu is None or gpu.status != "ok"):
            trial.failure = "It gives no readings since the load."


def _same_gpu(gpu: Gpu, snapshot: Snapshot) -> Gpu | None:
    return next((each for each in snapshot.gpus if each.uuid == gpu.uuid), None)
