"""The settings file."""

import os
import sys

import pytest

from gputop import settings
from gputop.cli import main
from gputop.cli.monitor import build_parser, fill_in_settings
from gputop.errors import UsageError
from gputop.sampler.config import COUNTER_SOURCES
from gputop.settings import schema


@pytest.fixture
def settings_file(tmp_path, monkeypatch):
    for variable in ("XDG_CONFIG_HOME", "APPDATA"):
        monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "gputop").mkdir()
    return tmp_path / "gputop" / "config.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_give_defaults_that_flags_override(settings_file, encoding):
    text = 'interval = 2\r\ndriver-timeout = 9.5\r\nreadonly = true\r\nlayout = "lines"\r\n'
    settings_file.write_bytes(text.encode(encoding))
    args = build_parser().parse_args(["--interval", "5"])
    fill_in_settings(args)
    assert (args.interval, args.driver_timeout, args.readonly, args.layout, args.ascii) == (
        5,
        9.5,
        True,
        "lines",
        False,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("intervall = 2", "`intervall` is not a setting; did you mean `interval`?"),
        ('interval = "2"', "`interval` must be a number from 0.1 to 86400, without quotes"),
        ("ascii = 1", "`ascii` must be true or false"),
        ('sort = "size"', "`sort` must be one of gpu, memory"),
        ("sort = []", "`sort` must be one of"),
        ("ascii = true\nlayout = lines", "in `layout = lines`"),
    ],
)
def test_a_mistake_in_the_settings_is_named_by_its_key(settings_file, capsys, text, message):
    settings_file.write_text(text + "\n")
    assert main(["--once"]) == 2
    assert message in capsys.readouterr().err


def test_the_settings_offer_what_the_screen_has():
    from gputop.tui.data import view

    offered = {"layout": view.LAYOUTS, "sort": view.SORTS, "graph": view.GRAPHS, "span": view.SPANS}
    offered["counters"] = COUNTER_SOURCES
    assert {key: tuple(choices) for key, choices in offered.items()} == schema.CHOICES


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has APPDATA instead")
def test_without_xdg_config_home_the_file_is_under_dot_config(monkeypatch):
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("HOME", "/people/a17")
    assert settings.path() == "/people/a17/.config/gputop/config.toml"


def test_a_folder_is_no_settings_file(settings_file):
    """Docker makes one when it is told to mount a file that doesn't exist."""
    settings_file.mkdir()
    with pytest.raises(UsageError, match=r"config\.toml: "):
        settings.load()


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_a_link_to_the_null_device_gives_no_settings(settings_file):
    settings_file.symlink_to(os.devnull)
    assert settings.load() == {}
