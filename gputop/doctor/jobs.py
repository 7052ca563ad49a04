"""Checks of what gputop needs to name a job's cause and its lines."""

import os
import sys
from collections.abc import Iterator

from gputop.doctor.lookup import installed
from gputop.doctor.report import Diagnosis
from gputop.host.activity.threads import scheduler_times
from gputop.why import permission
from gputop.why.py_spy import INSTALL_PY_SPY, find_py_spy


def findings() -> Iterator[Diagnosis]:
    if scheduler_times(os.getpid(), os.getpid()):
        yield Diagnosis("Causes", "the kernel counts the time that threads queue for a core")
    else:
        yield Diagnosis("Causes", "this system does not count the time that threads queue, so fewer causes are named")
    if py_spy := find_py_spy():
        yield Diagnosis("Stacks", ", ".join([*installed("py-spy"), py_spy]))
    else:
        yield Diagnosis("Stacks", "py-spy was not found, so `gputop why` names no lines", INSTALL_PY_SPY)
    if sys.platform == "linux":
        yield _ptrace()


def _ptrace() -> Diagnosis:
    scope = permission.ptrace_scope()
    setting = f"Yama's ptrace_scope is {scope}"
    with_sudo = f"run {permission.WHY_AS_ROOT.format(pid='PID')}"
    if scope == permission.NOBODY:
        return Diagnosis("Ptrace", f"{setting}: nobody can read stacks", "Restart the machine with a lower value.")
    if scope == 0 or permission.is_root():
        return Diagnosis("Ptrace", "Yama does not keep this user from reading the stacks of a job")
    if scope == permission.ONLY_ROOT:
        return Diagnosis("Ptrace", f"{setting}: only root can read stacks", f"For the lines, {with_sudo}.")
    remedy = f"For the lines, start the job with `gputop run --why -- CMD`, or {with_sudo}."
    return Diagnosis("Ptrace", f"{setting}: `gputop why` gives the cause, but no lines", remedy)
