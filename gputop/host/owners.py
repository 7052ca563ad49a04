"""The container, pod or batch job that a process runs in, from its cgroups (v1 or v2)."""

import logging
import os
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec

from gputop.model import Owner
from gputop.text import storable

logger = logging.getLogger(__name__)

PROC = "/proc"
DOCKER_DATA = "/var/lib/docker"
DOCKER_SOCKET = "/var/run/docker.sock"
PODMAN_DATA = "/var/lib/containers/storage"
POD_LOGS = "/var/log/pods"

# The first that matches counts: pods and batch jobs hold containers.
_FORMS = {
    "kubernetes": r"kubepods.*?pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})",
    "slurm": r"/slurm[^/\n]*/(?:.*/)?job_(\d+)|slurmstepd\.scope/job_(\d+)",
    "podman": r"libpod-(?!conmon)(?:payload-)?([0-9a-f]{64})",
    "docker": r"docker[-/]([0-9a-f]{64})",
    "container": r"[-/:]([0-9a-f]{64})(?:\.scope)?(?:/|$)",
}


def owner_of(pid: int, user: str | None) -> Owner | None:
    try:
        with open(f"{PROC}/{pid}/cgroup", errors="replace") as file:
            cgroups = file.read()
    except OSError:
        return None
    for kind, form in _FORMS.items():
        if match := re.search(form, cgroups, re.MULTILINE):
            full_id = match[match.lastindex or 1].replace("_", "-")
            short_id = full_id if kind == "slurm" else full_id[: 8 if kind == "kubernetes" else 12]
            return Owner(kind, short_id, _name(kind, full_id, user))
    return None


@lru_cache(maxsize=256)
def _name(kind: str, full_id: str, user: str | None) -> str | None:
    """The first name that this user can read."""
    ways: dict[str, tuple[Callable[[], str], ...]] = {
        "docker": (lambda: _docker_file(full_id), lambda: _docker_daemon(full_id)),
        "podman": (
            lambda: _podman(PODMAN_DATA, full_id),
            lambda: _podman(os.path.expanduser(f"~{user}/.local/share/containers/storage"), full_id),
        ),
        "kubernetes": (lambda: _pod(full_id),),
    }
    for way in ways.get(kind, ()):
        try:
            return storable(way())
        except Exception as error:  # these files and answers belong to others, and may hold anything
            logger.debug("name of %s %s: %r", kind, full_id[:12], error)
    return None


def _json(path: str) -> Any:
    with open(path, "rb") as file:
        return msgspec.json.decode(file.read(2**24))


def _docker_file(full_id: str) -> str:
    return str(_json(f"{DOCKER_DATA}/containers/{full_id}/config.v2.json")["Name"]).lstrip("/")


def _docker_daemon(full_id: str) -> str:
    import socket

    host = os.environ.get("DOCKER_HOST", "")
    with socket.socket(getattr(socket, "AF_UNIX")) as daemon:  # noqa: B009 - Windows' stubs lack it
        daemon.settimeout(0.2)
        daemon.connect(host.removeprefix("unix://") if host.startswith("unix://") else DOCKER_SOCKET)
        daemon.sendall(f"GET /containers/{full_id}/json HTTP/1.0\r\n\r\n".encode())
        with daemon.makefile("rb") as answer:
            body = answer.read(2**24).partition(b"\r\n\r\n")[2]
    return str(msgspec.json.decode(body)["Name"]).lstrip("/")


def _podman(storage: str, full_id: str) -> str:
    containers = _json(f"{storage}/overlay-containers/containers.json")
    return str(next(container["names"][0] for container in containers if container["id"] == full_id))


def _pod(uid: str) -> str:
    namespace, name, _ = next(folder for folder in os.listdir(POD_LOGS) if folder.endswith(f"_{uid}")).split("_")
    return f"{namespace}/{name}"
