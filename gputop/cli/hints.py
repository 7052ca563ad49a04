"""Says what to type instead of a word that a command doesn't know.

Most such words are flags that people bring from nvidia-smi, nvitop, gpustat, nvtop and watch, or near misses.
"""

import argparse
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from gputop.cli import COMMANDS
from gputop.cli.options import Parser, comma_list, pid_list
from gputop.text import storable

_DASHES = "-–—"  # word processors and web pages turn `--` into one long dash
_QUOTED_LENGTH = 60
_JOINED = re.compile(r"(-lms|-[A-Za-z])([\d.].*)")
_LEAST_LIKENESS = 0.75


class _Counterpart(NamedTuple):
    """`words` starts with gputop's flag. Where it has `{}`, the user's own value goes, or else `example`."""

    words: str
    purpose: str
    example: str = ""

    @property
    def flag(self) -> str:
        return self.words.split()[0]


_GPU = _Counterpart("--gpu {}", "to choose GPUs", "0,2")
_INTERVAL = _Counterpart("--interval {}", "for the time between snapshots", "SECONDS")
_QUERY = _Counterpart("--query {}", "to choose fields", "FIELD,...")
_PROCESS_QUERY = _QUERY._replace(example="processes.pid,processes.name,processes.memory_bytes")
_CSV = _Counterpart("--csv", "for CSV")
_JSON = _Counterpart("--json", "for every reading")
_NO_HEADER = _Counterpart("--no-header", "for CSV without its first row")
_STREAM = _Counterpart("--stream", "to print without end")
_COUNT = _Counterpart("--count {}", "for a number of snapshots", "N")
_ONCE = _Counterpart("--once", "for one snapshot")
_DETAILS = _Counterpart("--once", "to print each process with its user, PID and command")
_USER = _Counterpart("--user {}", "to choose users", "USER")
_PID = _Counterpart("--pid {}", "to choose processes", "PID")
_LISTEN = _Counterpart("--listen ADDRESS:PORT", "for where to listen")
_SECONDS = _Counterpart("--seconds {}", "for how long", "SECONDS")

# Where the tools disagree on a letter, it has several counterparts. The first that the user's value fits gets it.
_COUNTERPARTS_OF_WORDS = {
    "-i": (_GPU, _INTERVAL),
    "--id -o --only -g --gpus --gpu-index --index --device --devices": (_GPU,),
    "-ov --only-visible": (_GPU._replace(example='"$CUDA_VISIBLE_DEVICES"'),),
    "-l --loop -lms --loop-ms --watch": (_INTERVAL, _STREAM),
    "dmon": (_Counterpart("--csv --stream", "for a row for each GPU and interval"),),
    "--delay --refresh": (_INTERVAL,),
    "-n": (_INTERVAL, _COUNT),
    "-d": (_INTERVAL, _QUERY, _SECONDS),
    "-t --time --duration": (_SECONDS,),
    "-c --iterations": (_COUNT,),
    "-1": (_ONCE,),
    "-b --batch": (_STREAM,),
    "-q -x --xml-format --snapshot -a --show-all -j": (_JSON,),
    "-s": (_JSON, _QUERY),
    "--query-gpu --display --select": (_QUERY,),
    "--query-compute-apps --query-accounted-apps": (_PROCESS_QUERY,),
    "--help-query-gpu --help-query-compute-apps": (_Counterpart("--query help", "to list the fields"),),
    "-L --list-gpus list": (_Counterpart("--query index,name,uuid", "to list the GPUs"),),
    "-F --show-fan --show-fan-speed": (_Counterpart("--query index,fan_pct", "for the fans"),),
    "-P --show-power": (_Counterpart("--query index,power.draw_w,power.limit_w", "for the power"),),
    "-e --show-codec": (_Counterpart("--query index,encoder_pct,decoder_pct", "for the video engines"),),
    "nvlink": (_Counterpart("--query index,nvlink.links,nvlink.links_up", "for the links"),),
    "--format": (_CSV, _JSON),
    "--noheader": (_NO_HEADER,),
    "-u --users": (_USER,),
    "-p": (_PID, _LISTEN),
    "--pids": (_PID,),
    "--show-user --show-pid --show-cmd --show-full-cmd -cp -cu -up -cpu -cup -ucp -cupP": (_DETAILS,),
    "pmon": (_Counterpart("--stream", "to print the GPUs and their processes without end"),),
    "-f --filename --output daemon": (_Counterpart("--record {}", "to save snapshots", "FILE"),),
    "-U --no-unicode": (_Counterpart("--ascii", "to draw with ASCII only"),),
    "-C --no-colour": (_Counterpart("--no-color", "for no colours"),),
    "-v -V": (_Counterpart("--version", "for the version"),),
    "--host --hosts": (_Counterpart("--ssh {}", "to watch other hosts", "HOST,..."), _LISTEN),
    "--port --bind --address": (_LISTEN,),
    "--regs -maxrregcount --maxrregcount": (_Counterpart("--registers {}", "for the registers of a thread", "N"),),
    "--smem": (_Counterpart("--shared {}", "for the shared memory of a block", "BYTES"),),
    "-?": (_Counterpart("--help", "for the flags"),),
}
COUNTERPARTS = {word: counterparts for words, counterparts in _COUNTERPARTS_OF_WORDS.items() for word in words.split()}
_IN_MILLISECONDS = ("-lms", "--loop-ms")
_WITHOUT_A_FLAG = {
    ("gputop why", "-p"): "gputop why PID",
    ("gputop why", "--pid"): "gputop why PID",
    ("gputop pick", "-n"): "gputop pick 2",
    ("gputop pick", "--count"): "gputop pick 2",
}

_REMARKS_ON_WORDS = {
    "-m --monitor": "plain `gputop` opens the screen",
    "--color --force-color --colorful": "colours are on in a terminal, and --no-color turns them off",
    "-pm --persistence-mode -pl --power-limit -r --gpu-reset -ac -rac -lgc -rgc -lmc -rmc -mig mig --compute-mode": (
        "gputop changes nothing on a GPU, so use nvidia-smi for that"
    ),
    "topo": "gputop doesn't show the topology, so use nvidia-smi for that",
}
REMARKS = {word: remark for words, remark in _REMARKS_ON_WORDS.items() for word in words.split()}


class _Stray(NamedTuple):
    """A word that the command has no use for."""

    name: str
    value: str = ""
    after: argparse.Action | None = None
    """The flag whose value it follows."""


def hint_for(parser: Parser, words: Sequence[str]) -> str | None:
    """One line about the words that the parser doesn't know. None if the mistake is another, such as a bad value."""
    strays = list(_strays(parser, words))
    if not strays:
        return None
    if strays[0].name in COMMANDS and _is_plain_gputop(parser):  # the other strays are that command's own words
        return f"a command goes before its flags, as in `gputop {strays[0].name} --help`"
    hints = [hint for stray in strays if (hint := _hint(parser, stray))]
    if hints:
        return "; ".join(dict.fromkeys(hints))
    names = storable(" ".join(stray.name for stray in strays), _QUOTED_LENGTH)
    return f"unrecognized arguments: {names} (`{parser.prog} --help` lists what it takes)"


def flags_of(parser: Parser) -> dict[str, argparse.Action]:
    return {flag: action for action in parser.arguments for flag in action.option_strings}


def _is_plain_gputop(parser: Parser) -> bool:
    return parser.prog == "gputop"


def _strays(parser: Parser, words: Sequence[str]) -> Iterator[_Stray]:
    """argparse can't say which they are: it takes the 0 of `pick -i 0` for a count, and stops there."""
    positionals = [action for action in parser.arguments if not action.option_strings]
    flags = flags_of(parser)
    rest = list(words[: words.index("--")] if "--" in words else words)
    last_flag = None
    while rest:
        word = rest.pop(0)
        name, equals, value = word.partition("=")
        value_follows = not equals and bool(rest) and not _is_a_flag(rest[0])
        if flag := flags.get(name):
            last_flag = flag
            if flag.nargs != 0 and not equals and rest and (value_follows or re.match(r"-[\d.]", rest[0])):
                rest.pop(0)
        elif _is_a_flag(word):
            last_flag = None
            if joined := _JOINED.fullmatch(word):
                name, value = joined.groups()
            elif value_follows:
                value = rest.pop(0)
                while not positionals and rest and rest[0].isdecimal():  # nvitop's `--only 0 1`
                    value += f",{rest.pop(0)}"
            yield _Stray(name, value)
        elif not positionals:
            yield _Stray(word, after=last_flag)
        elif positionals.pop(0).nargs == argparse.REMAINDER:
            return  # the rest is the job's
    if "--" in words and _is_plain_gputop(parser) and words[-1] != "--":
        yield _Stray("--")


def _is_a_flag(word: str) -> bool:
    return len(word) > 1 and word[0] in _DASHES


def _hint(parser: Parser, stray: _Stray) -> str | None:
    shown = storable(stray.name, _QUOTED_LENGTH)
    if stray.name == "--":
        return "to run a job, use `gputop run -- CMD`"
    if stray.name in REMARKS:
        return f"there is no {shown}: {REMARKS[stray.name]}"
    if example := _WITHOUT_A_FLAG.get((parser.prog, stray.name)):
        return f"leave out {shown}, as in `{example}`"
    if advice := _counterparts(parser, stray):
        return f"instead of {shown}, use {advice}"
    if similar := _similar_word(parser, stray.name):
        return f"there is no {shown}: did you mean {similar}?"
    if stray.after and stray.after.type in (comma_list, pid_list):
        return f"{shown} is a word too many: join the values of {stray.after.option_strings[0]} with commas"
    if _is_plain_gputop(parser) and stray.name.endswith((".jsonl", ".json", ".gz")):
        return f"to play {shown}, put --replay before it"
    if stray.name.startswith("-u") and (advice := _counterparts(parser, _Stray("-u", stray.name.removeprefix("-u")))):
        return f"instead of {shown}, use {advice}"
    return None


def _counterparts(parser: Parser, stray: _Stray) -> str:
    """Those that this command has."""
    flags = flags_of(parser)
    if stray.name == "--format" and "--no-header" in flags and "noheader" in stray.value:
        return f"{_CSV.words} {_NO_HEADER.words}"
    offered = [counterpart for counterpart in COUNTERPARTS.get(stray.name, ()) if counterpart.flag in flags]
    advice = []
    value_is_placed = False
    for counterpart in offered:
        value = _own_value(stray, counterpart)
        if value_is_placed or not _fits(flags[counterpart.flag], value):
            words = counterpart.words.format(counterpart.example)
        else:
            words, value_is_placed = counterpart.words.format(shlex.quote(value)), True
        advice.append(f"{words} {counterpart.purpose}")
    return ", or ".join(advice)


def _own_value(stray: _Stray, counterpart: _Counterpart) -> str:
    """The user's value as gputop takes it. Empty if that can't be told."""
    if counterpart.flag == "--query":
        return _own_fields(stray.value, of_processes=stray.name.endswith("-apps"))
    if stray.name in _IN_MILLISECONDS:
        return f"{int(stray.value) / 1000:g}" if stray.value.isdecimal() else ""
    if stray.name == "-d":  # seconds to nvidia-smi, but tenths of them to nvtop
        return ""
    if counterpart is _GPU and not re.fullmatch(r"(\d+|GPU-[\w-]+)(,(\d+|GPU-[\w-]+))*", stray.value):
        return ""
    return stray.value


def _own_fields(names: str, of_processes: bool) -> str:
    """gputop's names for nvidia-smi's fields, if it has them all."""
    from gputop.catalog.fields import FIELDS
    from gputop.outputs.query import FROM_NVIDIA_SMI

    # Such as memory.used and power.draw, which have their unit in their name here.
    renamed = {field.rpartition("_")[0]: field for field in FIELDS if field.endswith(("_bytes", "_w", "_c"))}
    renamed |= FROM_NVIDIA_SMI
    if of_processes:
        renamed["name"] = "processes.name"
    fields = [renamed.get(name, name) for name in names.replace(" ", "").split(",")]
    return ",".join(fields) if all(field in FIELDS for field in fields) else ""


def _fits(flag: argparse.Action, value: str) -> bool:
    if not value:
        return False
    try:
        if callable(flag.type):
            flag.type(value)
    except argparse.ArgumentTypeError:
        return False
    return True


def _similar_word(parser: Parser, word: str) -> str | None:
    """A flag or a command that is misspelled, abbreviated, or has the wrong dashes."""
    flags = [flag for flag, action in flags_of(parser).items() if action.help != argparse.SUPPRESS]
    own = {flag.lstrip("-"): flag for flag in flags if flag.startswith("--")}
    if _is_plain_gputop(parser):
        own |= {name: f"`gputop {name}`" for name in COMMANDS}
    matches = _nearest(word.lstrip(_DASHES).lower().replace("_", "-"), own)
    return " or ".join(own[match] for match in matches) or None


def _nearest(bare_word: str, names: Collection[str]) -> list[str]:
    if len(bare_word) < 2:
        return []
    if bare_word in names:
        return [bare_word]
    abbreviated = [name for name in names if name.startswith(bare_word)]
    return abbreviated or get_close_matches(bare_word, names, n=1, cutoff=_LEAST_LIKENESS)
