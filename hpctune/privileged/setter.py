"""The root process that lives as long as its job: it moves the clocks that no file sets.

All that a user can tell it is two bytes: places in a record that root made. It serves one client, of
the job's user, and resets what it moved when that client is gone. The epilog ends it, and resets again.
"""

import contextlib
import ctypes
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path
from typing import NoReturn

from hpctune.hardware import allocation, devices, files
from hpctune.hardware.devices import link
from hpctune.hardware.devices.mover import Mover
from hpctune.hardware.locks import locked, try_lock
from hpctune.hardware.roots import Roots
from hpctune.privileged import processes
from hpctune.store.journal import Grant

CLONE_NEWNET = 0x40000000
LOOK_S = 1.0
REST_S = 0.002  # The setter rests after each message or caller, so that a flood costs root little.
END_LIMIT_S = 3.0


def _lock_path(roots: Roots, grant: Grant) -> Path:
    """Locked while a setter lives, and holds its process id."""
    return allocation.grant_dir(roots, grant) / "setter.lock"


def _used_path(roots: Roots, grant: Grant) -> Path:
    """Made before the first clock moves. If a job moved none, the epilog leaves the devices alone."""
    return allocation.grant_dir(roots, grant) / "setter.used"


def start(roots: Roots, grant: Grant) -> None:
    """The grant must be on record. The socket is listening when this returns."""
    path = link.socket_path(roots, grant)
    path.unlink(missing_ok=True)
    if (lock := try_lock(_lock_path(roots, grant))) is None:
        raise OSError(0, "an earlier setter still runs", str(path))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, link.short(path) as address:
        try:
            listener.bind(address)
            path.chmod(0o600)
            os.chown(path, grant.uid, -1)
            listener.listen(4)
            # Slurm ends a hook's process group, and waits for all who hold its output.
            setter = subprocess.Popen(
                [sys.executable, "-I", "-m", "hpctune", "_setter"],
                env=os.environ,
                stdin=listener.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lock],
                start_new_session=True,
            )
            _lock_path(roots, grant).write_text(f"{setter.pid}\n")
        finally:
            os.close(lock)


def stop(roots: Roots, grant: Grant) -> list[str]:
    """Ends the setter, and resets whatever became of it. Returns the failures."""
    link.socket_path(roots, grant).unlink(missing_ok=True)
    with locked(_lock_path(roots, grant)) as is_gone:
        if not is_gone and (pid := files.optional_number(_lock_path(roots, grant))):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    with locked(_lock_path(roots, grant), END_LIMIT_S) as is_gone:
        failures = [] if is_gone else ["the root setter does not end, so its driver hangs"]
    if _used_path(roots, grant).exists():
        failures += devices.reset_all(grant.devices).values()
    if not failures:
        _used_path(roots, grant).unlink(missing_ok=True)
    return failures


def serve() -> NoReturn:
    """Standard input is the listening socket."""
    Path("/proc/self/comm").write_text("hpctune-setter")
    ctypes.CDLL(None).unshare(CLONE_NEWNET)  # It needs no network; in a container this may be refused.
    roots, listener = Roots.from_environ(), socket.socket(fileno=0)
    if grant := allocation.job_grant(roots):
        mover = Mover(grant.devices)
        while allocation.job_grant(roots) == grant:
            if select.select([listener], [], [], 5 * LOOK_S)[0]:
                with listener.accept()[0] as client, contextlib.suppress(OSError):
                    if _may_call(client, grant):
                        _attend(client, listener, roots, grant, mover)
                time.sleep(REST_S)
    os._exit(0)


def _may_call(client: socket.socket, grant: Grant) -> bool:
    """On a shared node the same user may have other jobs, which have setters of their own."""
    credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, uid, _ = struct.unpack("iII", credentials)
    return uid == grant.uid and (not grant.gpus or processes.job_of(pid) in (None, grant.job_id))


def _attend(client: socket.socket, listener: socket.socket, roots: Roots, grant: Grant, mover: Mover) -> None:
    def answer(kind: int, failure: int = 0) -> None:
        client.send(bytes((kind, failure % 256)), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    has_failed = False
    try:
        answer(link.WELCOME)
        while True:
            ready = select.select([client, listener], [], [], LOOK_S)[0]
            if client in ready:
                request = client.recv(3)
                if request == link.SETTLE:
                    answer(link.SETTLED, mover.settle())
                elif len(request) == 2 and _is_offered(grant, *request):
                    _used_path(roots, grant).touch(0o600)
                    mover.request(*request)
                else:  # The client has hung up, or is not hpctune.
                    return
            elif listener in ready:
                listener.accept()[0].close()
            if not has_failed and (failure := mover.failure()):
                has_failed = True
                answer(link.FAILED, failure)
            time.sleep(REST_S)
    finally:
        answer(link.RESET, mover.reset())


def _is_offered(grant: Grant, device: int, step: int) -> bool:
    return device < len(grant.devices) and step < len(grant.devices[device].steps_mhz)
