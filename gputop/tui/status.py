"""A GPU's state in words and colour, the same in every layout."""

from gputop import units
from gputop.catalog.codes import VERDICTS
from gputop.model import Gpu, Verdict
from gputop.outputs import phrases
from gputop.tui.cells import Span, cells, crop
from gputop.tui.state import Card
from gputop.tui.styles import BOLD, DIM, GREEN, MAGENTA, PLAIN, RED, YELLOW, bold

_STYLE_OF_USE = {"none": DIM, "wasteful": YELLOW, "good": GREEN}
_STYLES = {code: _STYLE_OF_USE[verdict.use] for code, verdict in VERDICTS.items()} | {"copying": MAGENTA}
_HOT_MARGIN_C = 5


def style_of(verdict: Verdict) -> str:
    return _STYLES.get(verdict.code, DIM)


def label(card: Card) -> Span:
    gpu = card.gpu
    if card.age_s:
        return f"{units.duration(card.age_s)} old", RED
    if gpu.status != "ok":
        return cells(phrases.state(gpu)), DIM if gpu.status == "asleep" else RED
    return cells(phrases.state(gpu)), style_of(gpu.verdict)


def sentence(card: Card) -> list[Span]:
    text, style = label(card)
    if card.age_s:
        return [("Stale", bold(RED)), (f"  These readings are {text}.", PLAIN)]
    estimate = " (estimate)" if card.gpu.verdict.basis == "estimate" and style in (GREEN, YELLOW, MAGENTA) else ""
    estimate = "" if card.gpu.verdict.code in ("holding", "waiting") else estimate
    name = (text[:1].upper() + text[1:], BOLD if style == DIM else bold(style))
    return [name, (estimate, DIM), ("  " + cells(card.gpu.verdict.text), PLAIN)]


def warnings(gpu: Gpu) -> list[list[Span]]:
    return [[("! ", bold(RED)), (cells(warning.text), RED)] for warning in gpu.warnings]


def temperature(gpu: Gpu) -> Span:
    now, limit = gpu.temperature.gpu_c, gpu.temperature.slowdown_c
    hot = now is not None and limit is not None and now >= limit - _HOT_MARGIN_C
    return units.quantity(now, "°C"), bold(RED) if hot else PLAIN


def who(gpu: Gpu, width: int = 14) -> str:
    names = phrases.users(gpu)
    others = f" +{len(names) - 1}" if len(names) > 1 else ""
    return crop(cells(names[0]), width - len(others)) + others if names else ""
