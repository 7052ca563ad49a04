import os
import select
import shutil
import subprocess
import sys

import pytest

from tests.support import streams
from tests.support.streams import wait_until

cli = streams.cli
CASES = {
    "gputop --repl": "gputop --replay",
    "gputop occ": "gputop occupancy",
    "gputop help occ": "gputop help occupancy",
    "gputop pick --wa": "gputop pick --wait",
    "gputop completion z": "gputop completion zsh",
    "gputop --replay nig": "gputop --replay night.gz",
    "gputop --query index,memory.fr": "gputop --query index,memory.free_bytes",
    "gputop run -- cat nig": "gputop run -- cat night.gz",
    "gputop run -- printen": "gputop run -- printenv",
    "gputop pick 2 -- cat nig": "gputop pick 2 -- cat night.gz",
    "gputop pick -- printen": "gputop pick -- printenv",
    "gputop load ten": "gputop load tensor",
    "gputop occupancy nig": "gputop occupancy night.gz",
    "gputop pick 2 --wa": "gputop pick 2 --wait",
    "gputop pick nig": "gputop pick nig",
    "gputop run -- cat --nig": "gputop run -- cat --nig",
    "gputop run --ker": "gputop run --kernels",
    "gputop run --report nig": "gputop run --report night.gz",
}
SHELLS = {
    "bash": (["bash", "--norc", "-i"], "source ./script"),
    "zsh": (["zsh", "-f", "-i"], "fpath=($PWD $fpath); autoload compinit; compinit -uD"),
    "zsh, sourced": (["zsh", "-f", "-i"], "autoload compinit; compinit -uD; source <(cat _gputop)"),
}


@pytest.mark.parametrize("way", SHELLS)
def test_tab_completes_in_a_real_shell(cli, tmp_path, way):
    command, setup = SHELLS[way]
    shell = command[0]
    if sys.platform == "win32" or not shutil.which(shell):
        pytest.skip(f"needs {shell}; .ci/install-servers installs zsh")
    (tmp_path / ("script" if shell == "bash" else "_gputop")).write_text(cli("completion", shell).out)
    (tmp_path / "night.gz").touch()
    typed = tmp_path / "typed"
    master, slave = os.openpty()
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "TERM": "xterm"}
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), slave)

    def done():
        while select.select([master], [], [], 0)[0]:
            os.read(master, 2**16)
        return typed.exists() and typed.read_text().count("\n") == len(CASES)

    with subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True, **ends) as process:
        try:
            keys = [setup, 'gputop() { echo gputop "$@" >> typed; }', *(f"{line}\t" for line in CASES), ""]
            os.write(master, "\n".join(keys).encode())
            wait_until(done)
        finally:
            process.kill()
            os.close(master)
            os.close(slave)
    assert [line.rstrip(",") for line in typed.read_text().splitlines()] == list(CASES.values())
