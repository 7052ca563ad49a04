"""Hides the secrets in command lines and other text where they are read, so that no output can forget it.

A secret is known by its name, as in `--api-key VALUE`, or by its shape, as a password in a URL is. All else stays.
"""

import re
from collections.abc import Iterable, Iterator

from gputop.masking.names import is_secret, looks_random, may_name_a_secret
from gputop.text import MAX_COMMAND, MAX_TEXT, storable

MASK = "***"

Span = tuple[int, int]

# The group `secret` is what is hidden.
_SHAPES = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        # The password in a URL. People leave an `@` in it unescaped, so it runs to the last one before the path.
        r"://[^\s/:]*:(?P<secret>[^\s/]+|(?!\d+/)[^\s@]+)@(?!sha256:)",
        r"(?<![^\s=])[\w.-]+:(?P<secret>[^\s/@]+)@[\w.-]+:\d+(?![\w:])",  # a proxy, without its scheme
        r"://(?P<secret>\w{20,})@",
        r"(hooks\.slack\.com/\w+|discord(app)?\.com/api/webhooks|api\.telegram\.org)/(?P<secret>[\w/:-]+)",
        r"\b[Bb]earer +(?P<secret>[\w.~+/=-]{8,})",
        r"""\bCookie: *(?P<secret>[^"'\n]+)""",
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?P<secret>[^-]+)",
        # The keys of services, by the prefixes that their makers give them.
        r"(?<![A-Za-z0-9])(?P<secret>"
        r"(hf|api_org|gh[pousr]|npm|gsk|r8|[sr]k_(live|test))_[A-Za-z0-9]{20,}"
        r"|(github_pat_|glpat-|xox[abeprs]-|nvapi-|wandb_v1_|pypi-Ag|tskey-|AIza|ya29\.)[\w.-]{20,}"
        r"|sk-(ant|proj|or|svcacct)-[\w.-]{20,}"
        r"|(sk-|xai-|pplx-|dapi)[A-Za-z0-9]{20,}"
        r"|A[KS]IA[A-Z0-9]{16}\b"
        r"|eyJ[\w-]{10,}\.[\w-]+\.[\w-]*)",
    )
]

NAME = r"(?<![\w.-])(?P<name>[\w.-]+)"
QUOTED = r"""(?P<quote>["'])(?P<quoted>(?:\\.|(?!(?P=quote))[^\\])*)"""  # the text may be cut before its last quote


def with_masks(text: str, spans: Iterable[Span]) -> str:
    parts = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def without_shapes(text: str) -> str:
    for shape in _SHAPES:
        if shape.search(text):  # nearly all text has none, and a start masks every argument of every process
            text = with_masks(text, [found.span("secret") for found in shape.finditer(text)])
    return text


# --- Command lines

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_ONE_ASSIGNMENT = re.compile(r"([\w.+-]+)=((?:(?!,[\w.-]+=).)+)", re.DOTALL)


def masked_command(arguments: Iterable[str]) -> tuple[str, ...]:
    """Valid Unicode, cut to MAX_COMMAND characters in all."""
    kept: list[str] = []
    room = MAX_COMMAND
    previous = ""
    for argument in arguments:
        if room <= 1:
            return (*kept, "…")
        # It is cut for good only after the masking, since the start of a secret may not look like one.
        whole = argument[: 2 * MAX_COMMAND]
        is_another = kept[-1:] == [MASK] and _is_another_secret(whole, previous)
        kept.append(MASK if is_another else storable(_masked_argument(whole, previous), room))
        room -= len(kept[-1]) + 1
        previous = whole
    return tuple(kept)


def _masked_argument(argument: str, previous: str) -> str:
    """Here the shell has already said where a value ends, so it may hold spaces and quotes."""
    if _is_secret_after(previous, argument):
        return MASK
    assignment = _ONE_ASSIGNMENT.fullmatch(argument)
    if assignment and is_secret(assignment[1], assignment[2]):
        return f"{assignment[1]}={MASK}"
    return masked_within(argument)


def _is_secret_after(word: str, value: str) -> bool:
    """After a word that is no flag, as in `wandb login KEY`, most things are prose or other arguments."""
    if looks_random(value):
        return may_name_a_secret(word) and "=" not in word
    return _is_a_flag(word) and "=" not in word and not _is_a_flag(value) and is_secret(word, value)


def _is_another_secret(argument: str, secret: str) -> bool:
    """A flag may take several, as vLLM's `--api-key` does."""
    return looks_random(argument) or (argument[:3] == secret[:3] and not _is_a_flag(argument))


def _is_a_flag(argument: str) -> bool:
    return _FLAG.fullmatch(argument.partition("=")[0]) is not None


# --- Text that may be a whole command, JSON, a header or a URL

_SIGN = r"""(?P<sign>\\?["']?\]?\s?[=:]\s?|(?:\s|\\\n)+)"""
_SCHEME = r"(?i:(?:Bearer|Basic|Token|Api-?Key) +)?"
_LIST = r"""\[(?P<listed>\\?["'][^\]]*)"""
# It ends at a comma that starts a new pair, and at the end of an object.
_BARE = r"""(?P<bare>(?:[^\s"'&;,}]|,(?![\w.-]+=|[\s"'])|\}(?![\s,}"']|$))+)"""
# It takes only the name and looks ahead at the value, since a value may hold further pairs.
_PAIR = re.compile(rf"{NAME}(?={_SIGN}{_SCHEME}(?:\\?{QUOTED}|{_LIST}|{_BARE}))")


def masked_text(text: str, limit: int = MAX_TEXT) -> str:
    """For a message, or for a process's name, where a program may have put its arguments."""
    return storable(masked_within(text[:MAX_COMMAND]), limit)


def masked_within(text: str) -> str:
    return without_shapes(with_masks(text, _secret_values(text)))


def _secret_values(text: str) -> Iterator[Span]:
    for pair in _PAIR.finditer(text):
        if not may_name_a_secret(pair["name"]):
            continue
        group = next(group for group in ("quoted", "listed", "bare") if pair[group] is not None)
        is_assigned = "=" in pair["sign"] or ":" in pair["sign"]
        if (is_secret if is_assigned else _is_secret_after)(pair["name"], pair[group]):
            yield pair.span(group)
