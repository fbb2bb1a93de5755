"""Starts the job and its watcher, passes signals on, and ends as the job did."""

import contextlib
import os
import resource
import signal
import time
from typing import NoReturn

from hpctune.config.run_options import RunOptions
from hpctune.protocol.stderr import describe, say
from hpctune.rank import notes
from hpctune.rank import origin as origins
from hpctune.rank.children import close_others, fork_helper, wait_readable
from hpctune.rank.exit_status import as_shell_shows
from hpctune.rank.group_signals import GroupListener
from hpctune.rank.origin import Origin
from hpctune.slurm.placement import Placement

PR_SET_PDEATHSIG = 1
PR_SET_PTRACER = 0x59616D61
HOLD_LIMIT_S = 3.0  # The job starts unwatched if the watcher is not ready by then.
CLOCKS_HOLD_S = 30.0  # It waits this long for frequencies that the user has given.
AGENT_END_S = 0.2
FLUSH_LIMIT_S = 60.0  # This allows for followers and for a slow shared file system.
FAILED_LIMIT_S = 1.0  # Other ranks may be waiting for one that has failed.
_STOP_WORDS: dict[int, bytes] = {signal.SIGTERM: b"stopping\n", signal.SIGINT: b"interrupted\n"}


def supervise(command: list[str], options: RunOptions, placement: Placement, origin: Origin) -> NoReturn:
    """All signals must be blocked. Raises only while the job has not been started."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, the job's status would be lost.
    held, release = os.pipe()
    ready, announce = os.pipe()
    news, tell = os.pipe()
    wrapper = os.getpid()
    job = os.fork()
    if job == 0:
        try:
            origins.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # Killing the rank must kill the program.
            origins.prctl(PR_SET_PTRACER, wrapper)  # Yama then lets the wrapper's children read it.
            os.close(release)
            os.close(announce)
            wait_readable([held], CLOCKS_HOLD_S if options.sets_clocks_at_once else HOLD_LIMIT_S)
        finally:
            if os.getppid() == wrapper:
                origins.become(command, origin)
            os._exit(128 + signal.SIGKILL)

    def watch() -> None:
        os.setpgid(0, 0)  # It must outlive a SIGKILL to the job's group, to see the node restored.
        from hpctune.rank.watched_rank import WatchedRank
        from hpctune.rank.watcher_start import watch_rank

        os.read(ready, 1)
        watch_rank(WatchedRank(job, command, options, placement), news, release)

    watcher, listener = None, None
    try:
        watcher = fork_helper("hpctune-watcher", watch, (release, ready, news))
        listener = GroupListener()
        close_others((tell, *listener.descriptors))
    except Exception as error:
        say(f"cannot watch the job ({describe(error)}). It goes on untuned.")
        notes.give_up(os.environ.get(notes.VARIABLE, ""), wrapper)
        os.closerange(release, release + 1)
        os.closerange(announce, announce + 1)
    try:
        status = _relay_until_exit(job, watcher, listener, tell)
    except Exception as error:  # If this were raised, the caller would start the job a second time.
        say(f"can no longer pass signals on ({describe(error)}).")
        status = os.waitpid(job, 0)[1]
    try:
        limit_s = FAILED_LIMIT_S if status and placement.size != 1 else FLUSH_LIMIT_S
        _wind_up(watcher, listener, tell, status, limit_s)
    except Exception as error:
        say(f"could not finish its records ({describe(error)}). Run `hpctune doctor` on this node.")
    finally:
        _end_like(status)


def _relay_until_exit(job: int, watcher: int | None, listener: GroupListener | None, tell: int) -> int:
    while True:
        received = signal.sigwaitinfo(signal.valid_signals())
        number = received.si_signo
        if number == signal.SIGCHLD:
            changed, status = os.waitpid(job, os.WNOHANG | os.WUNTRACED)
            if changed and not os.WIFSTOPPED(status):
                return status
            if changed and os.WSTOPSIG(status) != signal.SIGSTOP:
                _stop_like(os.WSTOPSIG(status))  # On Ctrl-Z the shell waits for this process to stop.
            with contextlib.suppress(OSError):
                end = watcher and os.waitid(os.P_PID, watcher, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                if end and end.si_code != os.CLD_EXITED:  # Whatever killed it may have killed the agent too.
                    watcher = None
                    fork_helper("hpctune-repair", _repair, ())
        elif received.si_pid != os.getpid():  # Our own write to a dead helper raises SIGPIPE.
            delivered = False
            with contextlib.suppress(OSError):
                delivered = (
                    listener is not None and listener.also_got(number) and os.getpgid(job) == os.getpgrp()
                )
            with contextlib.suppress(OSError):
                if not delivered:
                    os.kill(job, number)
            _tell_of_signal(number, tell)


def _tell_of_signal(number: int, tell: int) -> None:
    """A program that is told to stop may exit with 0, and has still not done all of its work."""
    word = _STOP_WORDS.get(number)
    if word and (number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN):
        with contextlib.suppress(OSError):
            os.set_blocking(tell, False)
            os.write(tell, word)


def _wind_up(
    watcher: int | None, listener: GroupListener | None, tell: int, status: int, limit_s: float
) -> None:
    """Wait for the last flush, since Slurm kills what is left of a step when its last task ends."""
    if listener is not None:
        os.kill(listener.pid, signal.SIGKILL)
        os.waitpid(listener.pid, 0)
    if watcher is None:
        return
    with contextlib.suppress(OSError):
        os.write(tell, b"%d\n" % as_shell_shows(status))
    deadline = time.monotonic() + limit_s
    while not (ended := os.waitpid(watcher, os.WNOHANG))[0] and time.monotonic() < deadline:
        if received := signal.sigtimedwait({signal.SIGCHLD, *_STOP_WORDS}, 0.1):
            _tell_of_signal(received.si_signo, tell)  # The followers got it too.
    if not ended[0]:
        os.kill(watcher, signal.SIGKILL)
    if not ended[0] or ended[1]:
        _repair()


def _repair() -> None:
    from hpctune.rank.agent_link import repair_node

    # An agent that lives restores the node itself. One that is dying needs a moment to let go of it.
    time.sleep(AGENT_END_S)
    repair_node()


def _stop_like(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_BLOCK, {number})


def _end_like(status: int) -> NoReturn:
    if os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core file would overwrite the job's.
        with contextlib.suppress(OSError, ValueError):
            signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
        os.kill(os.getpid(), number)
        os._exit(128 + number)
    os._exit(os.WEXITSTATUS(status))
