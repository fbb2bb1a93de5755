"""The watcher's main loop. It tells the agent of its rank and that rank's followers, until all end."""

import contextlib
import os
import time
from collections.abc import Callable

import msgspec

from hpctune.model.errors import HpctuneError
from hpctune.model.events import RegionEntered
from hpctune.model.notices import Notice
from hpctune.model.plan import BEAT_S, beat_s
from hpctune.protocol import messages
from hpctune.protocol.rendezvous import Rendezvous
from hpctune.protocol.stderr import describe, say
from hpctune.protocol.tap import Tap
from hpctune.rank import agent_link as link
from hpctune.rank import notes
from hpctune.rank.children import let_go_of_stderr, wait_readable
from hpctune.rank.followers import Follower, Followers
from hpctune.rank.job_name import JobName
from hpctune.rank.observer import Observer, until_beat_s
from hpctune.rank.own_launches import OwnLaunches
from hpctune.rank.promotions import Promotions
from hpctune.rank.visits import Visits
from hpctune.rank.watched_rank import WatchedRank
from hpctune.rank.workers import Workers
from hpctune.rank.wrapper_news import WrapperNews
from hpctune.sampling.sampler import Sampler
from hpctune.store.run_folder.home import runs_home

DEFAULT_OBSERVED = 2
CLOCKS_LIMIT_S = 25.0
LATE_FOLLOWERS_S = 2.0  # The node's other ranks may also have wrappers of their own.
# How long a wrapper stays for its followers. They may be waiting for its exit: a launcher ends a job when
# a rank fails, Open MPI when one ends without MPI_Finalize, and a script may have a next line.
STAY_AFTER_FAILURE_S, STAY_S, STAY_AS_SRUN_TASK_S = 0.3, 3.0, 30.0


class Watcher:
    """Where the rank cannot be sampled, `sampler` is the line that says why."""

    def __init__(
        self,
        rank: WatchedRank,
        rendezvous: Rendezvous,
        sampler: Sampler | str,
        news: int,
        watch_follower: Callable[[WatchedRank, int], None],
    ) -> None:
        self._promotions = Promotions(rank, watch_follower)
        self._rank, self._rendezvous, self._wrapper = rank, rendezvous, WrapperNews(news)
        self._sampler: Sampler | None = None if isinstance(sampler, str) else sampler
        self._notices = [sampler] if isinstance(sampler, str) else []
        self._claim = os.environ.get(notes.VARIABLE, "") if rank.has_wrapper else ""
        self._wrapper_pid = os.getppid()
        self._own_launches = OwnLaunches(rank.pid, rank.placement)
        modules = self._sampler.modules if self._sampler else None
        self._job_name = JobName(rank.pid, rank.command, rank.placement.size, modules)
        self._observer: Observer | None = None
        self._followers: Followers | None = None
        self._visits: Visits | None = None
        self._taps: dict[int, Tap] = {}

    def run(self, started_s: float, release: int | None) -> None:
        """With `release`, the program has yet to start, and does so when that is closed."""
        placement = self._rank.placement
        self._started_s, self._awaits_clocks = started_s, release is not None
        try:
            try:
                self._channel = link.connect(self._rendezvous)
                self._begin(started_s)
                self._await_clocks()
            finally:
                if release is not None:
                    notes.let_start(self._claim)
                    os.close(release)
            while not self._wrapper.ended:
                self._turn()
            self._end()
        except OSError as error:
            self._stop_sampling()
            link.repair_node()
            if placement.local_rank == 0 or self._claim:
                cause = "" if isinstance(error, ConnectionResetError | BrokenPipeError) else f": {error}"
                raise HpctuneError(f"the agent on {placement.node} is gone{cause}") from error
        finally:
            self._stop_sampling()
            notes.give_up(self._claim, self._wrapper_pid)

    def _begin(self, started_s: float) -> None:
        pid, command, options, placement, has_wrapper, _ = self._rank
        sampler, send, cpus = self._sampler, self._channel.queue, frozenset(os.sched_getaffinity(0))
        folder = os.fsencode(
            options.out or os.path.join(runs_home(options.runs_dir), placement.default_folder_name)
        )
        is_central = bool(options.runs_dir and not options.out)
        options = msgspec.structs.replace(options, out=None, runs_dir=None)
        words = [word.encode(errors="replace").decode() for word in command]
        name = sampler.name if sampler else None
        send(
            messages.Hello(
                started_s, pid, placement, words, options, folder, name, cpus, has_wrapper, is_central
            )
        )
        self._channel.flush()
        # A node has only a few watchers unless every rank starts a wrapper of its own.
        are_few = bool(self._claim) or not has_wrapper
        if sampler:
            watchers = 1 if are_few else placement.local_size or 1
            self._observer = Observer(self._rank, sampler, self._channel, self._rendezvous, watchers)
        if are_few:
            with contextlib.suppress(OSError):  # The watcher can then use a CPU that the job leaves idle.
                os.sched_setaffinity(0, range(os.cpu_count() or 1))
        workers = Workers(pid, placement, sampler, started_s) if placement.local_size == 1 else None
        if self._claim or (workers and has_wrapper):
            leader = placement.rank, pid
            self._followers = Followers(self._claim, leader, send, self._promote, started_s, workers)
        at_once = (options.observe if isinstance(options.observe, int) else DEFAULT_OBSERVED) - 1
        if self._followers and self._observer and name == "perf" and at_once:
            self._visits = Visits(self._followers, self._observer, send, at_once, started_s)

    def _await_clocks(self) -> None:
        start_s, others = time.monotonic(), (self._rank.placement.local_size or 1) - 1

        def expects_followers() -> bool:
            are_missing = self._followers is not None and len(self._followers.running) < others
            return are_missing and time.monotonic() < start_s + LATE_FOLLOWERS_S

        has_to_wait = self._awaits_clocks
        while has_to_wait and (self._awaits_clocks or expects_followers()) and not self._wrapper.ended:
            if time.monotonic() > start_s + CLOCKS_LIMIT_S:
                line = f"the program began without its clocks, which took over {CLOCKS_LIMIT_S:.0f} s to set."
                self._channel.queue(messages.Noticed(Notice("knobs", line)))
                return
            if self._followers:
                self._followers.admit_waiting()
            wait_readable((self._wrapper.descriptor, self._channel.fileno()), 0.02)
            self._exchange()

    def _turn(self) -> None:
        channel, wake_fds = self._channel, (self._wrapper.descriptor, self._channel.fileno())
        is_visiting = self._visits is not None and self._visits.is_under_way
        period_s = BEAT_S if is_visiting else beat_s(time.monotonic() - self._started_s)
        try:
            if self._observer:
                self._observer.look(wake_fds, period_s)
            else:
                wait_readable(wake_fds, 0 if self._notices else until_beat_s(time.time(), period_s))
            leading = self._observer.leading_process if self._observer else None
            if program := self._job_name.look(leading):
                channel.queue(program)
            if self._visits:
                self._visits.tend(time.monotonic())
        except Exception as error:
            self._notices.append(f"sampling stopped: {describe(error)}. The job went on untuned.")
            channel.queue(RegionEntered(self._rank.placement.rank, time.monotonic(), None))
            self._stop_sampling()
        if self._followers:
            self._followers.tend(time.monotonic())
            self._promotions.end_all_but(self._followers.running)
            if self._rank.options.virtual_node and self._observer:
                self._tap(self._followers.running, self._observer.path)
        if self._own_launches.finds_first(time.monotonic()):
            channel.queue(messages.LaunchesByItself())
        while self._notices:
            channel.queue(messages.Noticed(Notice("sampling", self._notices.pop())))
        self._exchange()

    def _exchange(self) -> None:
        self._pass_news()
        for answer in self._channel.receive():
            if isinstance(answer, messages.Farewell):  # This early, it means that the agent has failed.
                raise ConnectionAbortedError(*answer.lines[:1])
            if isinstance(answer, messages.Alert):
                say(answer.line)
            else:
                self._awaits_clocks = False

    def _pass_news(self) -> None:
        for message in self._wrapper.read():
            self._channel.queue(message)
        self._channel.flush()

    def _end(self) -> None:
        status = self._wrapper.exit_status
        with contextlib.suppress(Exception):
            if self._visits:
                self._visits.finish(time.monotonic())
            if self._observer:
                self._observer.finish()
        self._stop_sampling()
        if followers := self._followers:
            notes.stop_inviting(self._claim)
            followers.admit()
            notes.clear_ended_launches(self._claim)
            notes.give_up(self._claim, self._wrapper_pid)
            self._claim = ""  # Another run may make the same one.
            self._channel.queue(RegionEntered(self._rank.placement.rank, time.monotonic(), None))
            if not self._await_followers(followers, _stay_s(status)):
                self._take_leave(messages.WrapperLeaves(status))
                if os.fork():  # The wrapper waits for this process, and the node is still to be measured.
                    os._exit(0)
                let_go_of_stderr()
                self._await_followers(followers, float("inf"))
        self._take_leave(messages.Goodbye(status))

    def _await_followers(self, followers: Followers, limit_s: float) -> bool:
        start_s = time.monotonic()
        while True:
            followers.drop_ended()
            self._promotions.end_all_but(followers.running)
            self._pass_news()
            waited_s = time.monotonic() - start_s
            if not followers.running or waited_s > limit_s:
                return not followers.running
            time.sleep(min(0.005 + waited_s / 10, 2.0))

    def _take_leave(self, message: messages.FromWatcher) -> None:
        self._channel.queue(message)
        for line in link.await_farewell(self._channel).lines:
            say(line)

    def _promote(self, follower: Follower) -> bool:
        if not self._sampler or self._sampler.name != "perf":
            return False
        self._promotions.start(follower)
        return True

    def _tap(self, followers: list[Follower], path: tuple[str, ...]) -> None:
        for follower in followers:
            if follower.rank not in self._taps:
                self._taps[follower.rank] = Tap(self._rendezvous.tap_socket, follower.rank)
            if path and follower.leader != follower.rank:
                self._taps[follower.rank].tell(follower.pid, follower.pid, path)

    def _stop_sampling(self) -> None:
        if self._observer:
            self._observer.close()
        sampler, self._sampler, self._observer, self._visits = self._sampler, None, None, None
        if sampler:
            with contextlib.suppress(Exception):
                sampler.close()


def _stay_s(exit_status: int | None) -> float:
    if exit_status != 0:
        return STAY_AFTER_FAILURE_S
    return STAY_AS_SRUN_TASK_S if os.environ.get("SLURM_TASK_PID") == str(os.getppid()) else STAY_S
