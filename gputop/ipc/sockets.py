"""Sockets between processes of one user, on Linux.

They have abstract names, so nothing is left behind, and nothing depends on a folder that a job can write to.
"""

import os
import socket
import struct
import sys
from contextlib import suppress

_CREDENTIALS = struct.Struct("iII")  # PID, user and group


def new_socket() -> socket.socket:
    if sys.platform != "linux":
        raise ConnectionRefusedError("this works on Linux only")
    return socket.socket(socket.AF_UNIX)


def is_our_user(connection: socket.socket) -> bool:
    if sys.platform != "linux":
        return False
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())


def address_of(service: str, pid: int) -> str:
    """tracer.c makes the same."""
    namespace = 0
    with suppress(OSError):
        namespace = os.stat("/proc/self/ns/pid").st_ino
    return f"\0gputop-{service}-{namespace}-{pid}"
