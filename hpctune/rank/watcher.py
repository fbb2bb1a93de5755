"""One per rank: samples the program, follows its regions, and tells the agent what changed."""

import contextlib
import os
import select
import time

import msgspec

from hpctune.config.run_options import RunOptions
from hpctune.model.errors import HpctuneError
from hpctune.model.notices import Notice
from hpctune.protocol.rendezvous import Rendezvous
from hpctune.protocol.stderr import describe, say
from hpctune.sampling.choose import open_sampler
from hpctune.sampling.modules import Modules
from hpctune.sampling.sampler import Sampler
from hpctune.slurm.placement import Placement

DEFAULT_RATE_HZ = 50.0


def watch_rank(
    job: int, command: list[str], options: RunOptions, placement: Placement, news: int, release: int
) -> None:
    """The job waits until `release` is closed. The wrapper writes to `news`: last of all, the exit status."""
    rendezvous = Rendezvous(placement)
    rendezvous.folder.mkdir(mode=0o700, exist_ok=True)
    rate_hz = options.sample_rate or DEFAULT_RATE_HZ
    sampler: Sampler | None = None
    notices = []
    try:
        modules = Modules(rendezvous.folder.with_name("symbols"))
        sampler = open_sampler(options.sampler, job, rate_hz, modules, ptrace_probes=options.ptrace_probes)
    except Exception as error:
        notices.append(f"cannot sample the program, so it has no regions: {describe(error)}.")
    cpus = frozenset(os.sched_getaffinity(0))
    os.close(release)
    started_s = time.monotonic()

    # Imported only now, to keep the job's wait short.
    from hpctune.model.events import RegionEntered
    from hpctune.protocol import messages
    from hpctune.rank import agent_link as link
    from hpctune.rank.observer import Observer

    folder = options.out or os.path.abspath(placement.default_folder_name)
    options = msgspec.structs.replace(options, out=None)
    words = [word.encode(errors="replace").decode() for word in command]
    try:
        channel = link.connect(rendezvous)
        channel.queue(
            messages.Hello(
                started_s,
                job,
                placement,
                words,
                options,
                os.fsencode(folder),
                sampler.name if sampler else None,
                cpus,
            )
        )
        channel.flush()
        wrapper = _WrapperNews(news)
        observer = Observer(sampler, channel, options, placement, rendezvous, rate_hz) if sampler else None
        while not wrapper.ended:
            try:
                if observer:
                    observer.look((news, channel.fileno()))
                else:
                    _pause((news, channel.fileno()), 0 if notices else 1)
            except Exception as error:
                notices.append(f"sampling stopped: {describe(error)}. The job went on untuned.")
                channel.queue(RegionEntered(placement.rank, time.monotonic(), None))
                observer = None
                _close(sampler)
            while notices:
                channel.queue(messages.Noticed(Notice("sampling", notices.pop())))
            if wrapper.says_stopping():
                channel.queue(messages.Stopping())
            channel.flush()
            for farewell in channel.receive():  # this early, it tells of the agent's failure
                raise ConnectionAbortedError(*farewell.lines[:1])
        if observer:
            with contextlib.suppress(Exception):
                observer.finish()
        channel.queue(messages.Goodbye(wrapper.exit_status))
        for line in link.await_farewell(channel).lines:
            say(line)
    except OSError as error:
        _close(sampler)
        link.repair_node()
        if placement.local_rank == 0:
            cause = "" if isinstance(error, ConnectionResetError | BrokenPipeError) else f": {error}"
            raise HpctuneError(f"the agent on {placement.node} is gone{cause}") from error
    finally:
        _close(sampler)


def _pause(descriptors: tuple[int, ...], timeout_s: float) -> None:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    poll.poll(1000 * timeout_s)


def _close(sampler: Sampler | None) -> None:
    if sampler:
        with contextlib.suppress(Exception):
            sampler.close()


class _WrapperNews:
    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self.ended = False
        self.exit_status: int | None = None  # stays None if the wrapper is killed

    def says_stopping(self) -> bool:
        try:
            words = os.read(self._descriptor, 1 << 16).split()
        except BlockingIOError:
            return False
        if words and words[-1].isdigit():
            self.exit_status = int(words[-1])
        self.ended = not words or self.exit_status is not None
        return b"stopping" in words
