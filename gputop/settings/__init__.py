"""Finds and reads the optional settings file, which gives defaults for `gputop`'s flags and its screen."""

import os
import re
import sys

import platformdirs.unix

from gputop.errors import UsageError


def path() -> str:
    if sys.platform == "win32":
        # platformdirs asks the Windows shell, which takes no notice when a user points APPDATA elsewhere.
        folder = os.environ.get("APPDATA") or platformdirs.user_config_dir(roaming=True)
    else:
        folder = platformdirs.unix.Unix().user_config_dir
    return os.path.join(folder, "gputop", "config.toml")


def load() -> dict[str, object]:
    """The settings that the file gives, by name."""
    file = path()
    if not os.path.exists(file):
        return {}
    # Most people have no such file, and without these imports the sampler starts sooner.
    import json

    import msgspec

    from gputop.settings.schema import validated

    text = ""
    try:
        with open(file, "rb") as stream:
            data = stream.read()
        text = data.decode(json.detect_encoding(data))  # Windows' editors write UTF-16, or a byte order mark
        return validated(msgspec.toml.decode(text))
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}") from None
    except UsageError as mistake:
        raise UsageError(f"{file}: {mistake}") from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not valid TOML: {_with_its_line(str(error), text)}") from None


def _with_its_line(message: str, text: str) -> str:
    match = re.search(r"at line (\d+), column \d+\)$", message)
    lines = text.splitlines()
    if match is None or int(match[1]) > len(lines):
        return message
    line = lines[int(match[1]) - 1].strip()
    return f"{message}, in `{line[:80]}`"
