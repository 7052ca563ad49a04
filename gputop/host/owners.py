"""Finds the container, pod or batch job that a process runs in, from its cgroups (v1 or v2)."""

import logging
import os
import re
from collections.abc import Callable
from functools import lru_cache, partial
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

# By kind, with the ID as the last group. The first that matches counts: pods and batch jobs hold containers.
_CGROUP_PATTERNS = {
    "kubernetes": r"kubepods.*?pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})",
    "slurm": r"/slurm[^/\n]*/(?:.*/)?job_(\d+)|slurmstepd\.scope/(?:job_(\d+)|(s[0-9A-Z]{13})\b)",
    "podman": r"libpod-(?!conmon)(?:payload-)?([0-9a-f]{64})",
    "docker": r"docker[-/]([0-9a-f]{64})",
    "container": r"[-/:]([0-9a-f]{64})(?:\.scope)?(?:/|$)",
}
_POD_ID_LENGTH = 8
_CONTAINER_ID_LENGTH = 12  # as `docker ps` shows it
_MAX_JSON_BYTES = 2**24  # rootless Podman's file is another user's, who may make it endless
_DAEMON_TIMEOUT_S = 0.2


def owner_of(pid: int, user: str | None) -> Owner | None:
    cgroups = _cgroups_of(pid)
    for kind, pattern in _CGROUP_PATTERNS.items():
        if match := re.search(pattern, cgroups, re.MULTILINE):
            full_id = match[match.lastindex or 1].replace("_", "-")  # systemd writes a pod's dashes as underscores
            return Owner(kind, _short_id(kind, full_id), _name(kind, full_id, user))
    return None


def slurm_step_of(pid: int) -> tuple[int | None, int | None]:
    """The numbers of its step, and of its task on this host. Both are None unless its cgroup has both."""
    match = re.search(r"/step_(\d+)/(?:user/)?task_(\d+)", _cgroups_of(pid))
    return (int(match[1]), int(match[2])) if match else (None, None)


def _cgroups_of(pid: int) -> str:
    try:
        with open(f"{PROC}/{pid}/cgroup", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _short_id(kind: str, full_id: str) -> str:
    if kind == "slurm":
        return full_id
    if kind == "kubernetes":
        return full_id[:_POD_ID_LENGTH]
    return full_id[:_CONTAINER_ID_LENGTH]


@lru_cache(maxsize=256)
def _name(kind: str, full_id: str, user: str | None) -> str | None:
    """The first name that we may read. `user` is the process's."""
    lookups: dict[str, list[Callable[[str], str]]] = {
        "docker": [_name_in_docker_files, _name_from_docker_daemon],
        "podman": [_name_in_podman_files, partial(_name_in_rootless_podman_files, user=user)],
        "kubernetes": [_name_of_pod],
    }
    for lookup in lookups.get(kind, ()):
        try:
            return storable(lookup(full_id))
        except Exception as error:  # these files and answers belong to others, and may hold anything
            logger.debug("name of %s %s: %r", kind, full_id[:_CONTAINER_ID_LENGTH], error)
    return None


def _read_json(path: str) -> Any:
    with open(path, "rb") as file:
        return msgspec.json.decode(file.read(_MAX_JSON_BYTES))


def _name_in_docker_files(full_id: str) -> str:
    config = _read_json(f"{DOCKER_DATA}/containers/{full_id}/config.v2.json")
    return str(config["Name"]).lstrip("/")


def _name_from_docker_daemon(full_id: str) -> str:
    import socket

    docker_host = os.environ.get("DOCKER_HOST", "")
    path = docker_host.removeprefix("unix://") if docker_host.startswith("unix://") else DOCKER_SOCKET
    with socket.socket(getattr(socket, "AF_UNIX")) as daemon:  # noqa: B009 - Windows' stubs lack it
        daemon.settimeout(_DAEMON_TIMEOUT_S)
        daemon.connect(path)
        daemon.sendall(f"GET /containers/{full_id}/json HTTP/1.0\r\n\r\n".encode())
        with daemon.makefile("rb") as answer:
            _headers, _, body = answer.read(_MAX_JSON_BYTES).partition(b"\r\n\r\n")
    return str(msgspec.json.decode(body)["Name"]).lstrip("/")


def _name_in_podman_files(full_id: str, storage: str | None = None) -> str:
    containers = _read_json(f"{storage or PODMAN_DATA}/overlay-containers/containers.json")
    container = next(container for container in containers if container["id"] == full_id)
    return str(container["names"][0])


def _name_in_rootless_podman_files(full_id: str, user: str | None) -> str:
    return _name_in_podman_files(full_id, os.path.expanduser(f"~{user}/.local/share/containers/storage"))


def _name_of_pod(uid: str) -> str:
    """The kubelet keeps a pod's logs in a folder called NAMESPACE_NAME_UID."""
    folder = next(folder for folder in os.listdir(POD_LOGS) if folder.endswith(f"_{uid}"))
    namespace, name, _uid = folder.split("_")
    return f"{namespace}/{name}"
