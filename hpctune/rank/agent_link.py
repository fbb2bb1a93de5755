"""A watcher's connection to its node's agent. The first watcher to come starts the agent."""

import os
import select
import socket
import sys

import msgspec

from hpctune.hardware.roots import Roots
from hpctune.protocol.messages import Alert, Channel, Farewell, FromAgent
from hpctune.protocol.rendezvous import Rendezvous
from hpctune.protocol.stderr import say

# The agent shares its CPUs with the job, so its libraries get one thread each.
_AGENT_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_ARENA_MAX": "1",
}


def connect(rendezvous: Rendezvous) -> Channel[FromAgent]:
    connection = socket.socket(socket.AF_UNIX)
    with rendezvous.turn():
        try:
            connection.connect(str(rendezvous.agent_socket))
        except (FileNotFoundError, ConnectionRefusedError):
            _start_agent(rendezvous)
            connection.connect(str(rendezvous.agent_socket))
    return Channel(connection, msgspec.json.Decoder(FromAgent))


def await_farewell(channel: Channel[FromAgent]) -> Farewell:
    """The wrapper ends this wait if it lasts too long."""
    poll = select.poll()
    while True:
        channel.flush()
        poll.register(channel, select.POLLIN | (select.POLLOUT if channel.has_unsent else 0))
        poll.poll()
        for answer in channel.receive():
            if isinstance(answer, Alert):
                say(answer.line)
            elif isinstance(answer, Farewell):
                return answer


def repair_node() -> None:
    """Undo what an agent that died has left. Does nothing while one lives."""
    from hpctune.hardware.recovery.restore import repair

    for failure in repair(Roots.from_environ()):
        say(f"{failure.rstrip('.')}. Run `hpctune restore` on this node.")


def _start_agent(rendezvous: Rendezvous) -> None:
    """It gets its socket already listening, as stdin, so no rank waits for it to load."""
    import subprocess  # Only the node's first watcher pays for the import.

    rendezvous.folder.mkdir(mode=0o700, exist_ok=True)
    rendezvous.agent_socket.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(rendezvous.agent_socket))
        listener.listen(4096)
        # Unlike os.posix_spawn, this can start a new session under conda's Python too.
        subprocess.Popen(
            [sys.executable, "-E", "-P", "-m", "hpctune", "_agent"],
            stdin=listener.fileno(),
            # A launcher waits for every process that holds the job's stderr.
            stderr=None if os.environ.get("HPCTUNE_DEBUG") else subprocess.DEVNULL,
            env=os.environ | _AGENT_ENVIRONMENT,
            start_new_session=True,
        )
