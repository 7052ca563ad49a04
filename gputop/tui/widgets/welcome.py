"""What the overview says while no GPU is known: the driver is starting, or can't."""

from textual.content import Content
from textual.widgets import Static

from gputop import units
from gputop.text import printable
from gputop.tui.data.store import Store

_PATIENCE_S = 3


class Welcome(Static):
    DEFAULT_CSS = "Welcome { height: 1fr; padding: 0 1; content-align: center middle; text-align: center; }"

    def show(self, store: Store) -> None:
        sentences = [Content.styled(printable(text), style) for text, style in _sentences(store)]
        self.update(Content("\n").join(sentences), layout=False)


def _sentences(store: Store) -> list[tuple[str, str]]:
    """Each with its style."""
    if not store.shown:
        sentences = [("Reading the recording…" if store.playback else "Starting the GPU driver…", "bold")]
        waited_s = store.clock() - store.started_at
        if waited_s >= _PATIENCE_S:
            remark = f"{units.duration(waited_s)} so far. Without persistence mode it can take half a minute."
            sentences.append((remark, "dim"))
        return sentences
    sentences = [(error.message, "bold") for snapshot in store.shown.values() for error in snapshot.errors]
    if not sentences:
        sentences.append(("No GPUs.", "bold"))
    if store.offers_demo:
        sentences.append(("Press d for a demo, recorded on a real GPU, or q to quit.", ""))
        sentences.append(("`gputop doctor` says more. gputop keeps trying.", "dim"))
    return sentences
