"""A child sees the parent's packages, and nothing of the folder that gputop was started in."""

import json
import os
import subprocess
import sys

import pytest

from gputop.ipc.child import python_command
from gputop.sampler.config import SamplerConfig
from gputop.sources import live
from tests.conftest import ROOT

PROBE = """
import json, sys
def main(*arguments):
    print(json.dumps({"arguments": arguments, "path": sys.path, "site": "site" in sys.modules}))
"""
PARENT = """
import os, subprocess, sys
from gputop.ipc.child import python_command
{prepare}
sys.exit(subprocess.call(python_command("probe")))
"""


@pytest.fixture
def packages(tmp_path):
    """A folder with the module `probe`, under a name that neither PYTHONPATH nor careless quoting could carry."""
    folder = tmp_path / f"pack'ages {os.pathsep} ä"
    folder.mkdir()
    (folder / "probe.py").write_text(PROBE)
    return folder


def report_of(command, **options):
    result = subprocess.run(command, capture_output=True, **options)
    assert (result.returncode, result.stderr) == (0, b"")
    return json.loads(result.stdout)


def test_arguments_and_a_path_entry_added_at_run_time_arrive_as_data(packages, monkeypatch):
    monkeypatch.syspath_prepend(packages)
    arguments = ['{"a": "b\\\\"}', "'); raise SystemExit('", "", "-c"]
    command = python_command("probe", *arguments)
    report = report_of(command)
    assert (report["arguments"], report["site"]) == (arguments, False)
    assert str(packages) in report["path"]
    assert command[:4] == python_command("other")[:4]


@pytest.mark.parametrize("start", [["parent.py"], ["-m", "parent"], ["-c", "import parent"]], ids=["script", "m", "c"])
def test_nothing_is_imported_from_the_launch_folder(tmp_path, start):
    home, extra = tmp_path / "home", tmp_path / "extra"
    home.mkdir()
    extra.mkdir()
    (extra / "probe.py").write_text(PROBE)
    # The traps are laid once the parent has its own imports.
    prepare = "for name in ('importlib', 'json', 'probe'): open(name + '.py', 'w').write('raise SystemExit(7)')"
    (home / "parent.py").write_text(PARENT.format(prepare=prepare))
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(extra), str(ROOT)])}
    report = report_of([sys.executable, *start], cwd=home, env=env)
    assert str(extra) in report["path"]
    assert not {"", str(home)} & set(report["path"])


def test_the_scripts_folder_is_left_out_from_elsewhere_too(tmp_path, packages):
    script = tmp_path / "bin" / "parent.py"
    script.parent.mkdir()
    script.write_text(PARENT.format(prepare="sys.path.append(sys.argv[1])"))
    assert str(script.parent) not in report_of([sys.executable, script, packages], cwd=tmp_path)["path"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows can't delete a working directory")
def test_a_deleted_working_directory_is_no_trouble(tmp_path, packages):
    (tmp_path / "gone").mkdir()
    (tmp_path / "parent.py").write_text(PARENT.format(prepare="sys.path.append(sys.argv[1]); os.rmdir(os.getcwd())"))
    assert report_of([sys.executable, tmp_path / "parent.py", packages], cwd=tmp_path / "gone")["arguments"] == []


def test_gputop_is_found_where_only_an_import_hook_knew_its_folder(packages, monkeypatch):
    others = [entry for entry in sys.path if entry != str(ROOT)]
    monkeypatch.setattr(sys, "path", [*others, str(packages)])
    assert report_of(python_command("probe"))["path"][0] == str(ROOT)


def test_the_sampler_gets_its_whole_config(packages, monkeypatch):
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setattr(live, "python_command", lambda _, *arguments: python_command("probe", *arguments))
    config = SamplerConfig(
        0.1, 7.5, "off", redact=True, debug=True, energy=True, first_window_s=2.0, profiled_gpus=["1"]
    )
    (sent,) = json.loads(live._start_sampler(config).receive(30).text)["arguments"]
    assert SamplerConfig(**json.loads(sent)) == config


@pytest.mark.parametrize(
    ("module", "slow"),
    [
        ("gputop.cli", {"msgspec", "psutil", "logging"}),
        ("gputop.sources.live", {"msgspec", "psutil", "logging"}),
        ("gputop.sampler.child", {"msgspec", "pynvml", "logging"}),
    ],
)
def test_slow_imports_wait_until_the_next_step_is_under_way(module, slow):
    code = f"import json, sys, {module}; print(json.dumps(list(sys.modules)))"
    assert not slow & set(report_of([sys.executable, "-S", "-c", code], cwd=ROOT))
