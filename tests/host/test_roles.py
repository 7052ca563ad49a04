"""What a job's children and threads are taken for."""

import pytest

from gputop.host.activity.model import Role
from gputop.host.activity.roles import role_of_child, role_of_thread

JOB = "python train.py"
SPAWN = ["python", "-c", "from multiprocessing.spawn import spawn_main; spawn_main()"]


@pytest.mark.parametrize(
    ("name", "command", "parent", "role"),
    [
        ("ptxas", "/env/triton/bin/ptxas a.ptx", Role.OWN, Role.COMPILER),
        ("x86_64-linux-gn", "/usr/bin/x86_64-linux-gnu-g++-13 a.cpp", Role.OTHER, Role.COMPILER),
        ("cl.exe", "C:\\VC\\cl.exe a.cpp", Role.OWN, Role.COMPILER),
        ("python", "python /env/torch/_inductor/compile_worker/__main__.py --workers=16", Role.OWN, Role.COMPILER),
        ("python", JOB, Role.OWN, Role.OWN),
        ("python", SPAWN, Role.OWN, Role.OWN),
        ("pt_data_worker", JOB, Role.OWN, Role.LOADER),
        ("ffmpeg", "ffmpeg -i a.mp4", Role.LOADER, Role.LOADER),
        ("python", "python evaluate.py --compiler gcc", Role.OWN, Role.OTHER),
        ("pt_data_worker", "python evaluate.py", Role.OTHER, Role.OTHER),
        ("make", "make evaluate", Role.OWN, Role.OTHER),
        ("python", "", Role.OWN, Role.OTHER),
    ],
)
def test_children(name, command, parent, role):
    words = command.split() if isinstance(command, str) else command
    assert role_of_child(name, words, JOB.split(), parent) is role


@pytest.mark.parametrize(
    ("role", "names"),
    [
        (Role.OWN, ["python", "Thread-1 (feed)"]),
        (Role.COMPILER, ["llvm-worker-3", "tf_xla-cpu-llvm", "tf_pjrt_compile"]),
        (Role.LOADER, ["tf_data_iterato", "prefetcher"]),
        (Role.OTHER, ["pt_autograd_0", "pt_data_pin", "pt_nccl_watchdg", "cuda-EvtHandlr", "tf_XLAEigen"]),
    ],
)
def test_threads(role, names):
    assert {role_of_thread(name, "python") for name in names} == {role}
