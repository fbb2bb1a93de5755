"""The ranks that have no watcher, and take their settings from an observed one.

They are the ranks that the start script replaced by their program, or the workers of torchrun and its like.
"""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from hpctune.model.events import RankLeft, RankSeen
from hpctune.model.notices import Notice
from hpctune.proc_stat import read_status
from hpctune.protocol import messages
from hpctune.rank.exit_status import ExitStatus
from hpctune.rank.notes import Note, read_notes
from hpctune.rank.scheduling import QueuedTime, bound_cpus
from hpctune.rank.workers import Workers, busiest_process
from hpctune.sampling.marks import has_marks
from hpctune.sampling.threads import thread_ids

FIRST_SURVEY_S = 0.25
SURVEYS_S = 40.0  # Programs bind their threads and exec one another early. Later only a visit looks.
SETTLED_S = 2.0  # A program that differs for this long is not merely slower to start.
READS_PER_S = 8.0  # of the followers' waiting times
MAX_PROMOTED = 3


@dataclass(eq=False)
class Follower:
    note: Note
    pid: int  # of its busiest process, which behind a script is not the first
    exit_status: ExitStatus | None  # None for a worker, whose launcher decides whether the job has failed
    cpus: frozenset[int] = frozenset()
    leader: int | None = None
    is_placed: bool = False  # Its leader was chosen by a look at it, and not by what most others do.
    odd_since_s: float | None = None  # since when it runs another program than the observed rank
    queued: QueuedTime = field(default_factory=QueuedTime)

    @property
    def rank(self) -> int:
        return self.note.rank

    @property
    def has_ended(self) -> bool:
        status = read_status(self.note.pid)
        return status is None or (status.state == b"Z" and len(thread_ids(self.note.pid)) < 2)


def program_of(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/exe")
    except OSError:
        return ""


class Followers:
    """`start_watcher` gives one of them a watcher of its own, and says whether it could."""

    def __init__(
        self,
        claim: str,
        leader: tuple[int, int],
        send: Callable[[messages.FromWatcher], None],
        start_watcher: Callable[[Follower], bool],
        now_s: float,
        workers: Workers | None = None,
    ) -> None:
        self.running: list[Follower] = []
        self.leader_rank, self._leader_pid = leader
        self.leader_program = ""
        self._claim, self._send, self._start_watcher = claim, send, start_watcher
        self._workers = workers
        self._start_s = self._read_s = now_s
        self._survey_s = now_s
        self._marks_s = [now_s + SETTLED_S, now_s + SURVEYS_S / 2]
        self._by_program: dict[str, int | None] = {}  # the leader of each other program
        self._promoted = 0
        self._admitted: set[Note] = set()
        self._vanished_s: float | None = None  # when one was first found to have ended unseen
        self._usual: int | None = self.leader_rank

    def tend(self, now_s: float) -> None:
        if self._workers and (found := self._workers.find_new(now_s)):
            self.drop_ended()  # A launcher may have started them again under the same numbers.
            self._add([Follower(note, note.pid, None, leader=self._usual) for note in found])
            self._start_s = self._survey_s = now_s
        if now_s >= self._survey_s:
            age_s = now_s - self._start_s
            self._survey_s = now_s + min(max(FIRST_SURVEY_S, age_s / 2), SURVEYS_S)
            newcomers = self.admit()
            if self._vanished_s is None and any(read_status(each.pid) is None for each in newcomers):
                self._vanished_s = now_s
            if self._vanished_s is not None and now_s - self._vanished_s > SETTLED_S:
                # In a job that goes on, a rank that is gone before the first look has probably failed.
                self._send(messages.FollowersEnded([None], 0))
            self.drop_ended()
            self.leader_program = program_of(leader_pid := busiest_process(self._leader_pid))
            for follower in list(self.running) if age_s < SURVEYS_S else newcomers:
                self.inspect(follower, now_s)
            if self._marks_s and now_s > self._marks_s[0]:
                del self._marks_s[0]
                self._seek_marks(leader_pid)
        if self.running and now_s - self._read_s > max(2.0, len(self.running) / READS_PER_S):
            self._read_s = now_s
            unwatched = [each for each in self.running if each.leader != each.rank]
            queued_s = sum(each.queued.take_s(each.pid, {each.pid}) or 0.0 for each in unwatched)
            self._send(messages.Followed(queued_s=queued_s))

    def admit(self) -> list[Follower]:
        notes = [note for note in read_notes(self._claim) if note not in self._admitted]
        newcomers = [Follower(note, note.pid, ExitStatus(note.pid), leader=self._usual) for note in notes]
        self._add(newcomers)
        return newcomers

    def _add(self, newcomers: list[Follower]) -> None:
        known = {note.rank for note in self._admitted}
        if joined := [(each.rank, each.note.local_rank) for each in newcomers if each.rank not in known]:
            self._send(messages.Followed(joined))
        self._admitted.update(each.note for each in newcomers)
        self.running += newcomers

    def admit_waiting(self) -> None:
        """They are still the start script, so only their CPUs tell anything."""
        for follower in self.admit():
            self._tell_cpus(follower, bound_cpus([follower.pid]))

    def _tell_cpus(self, follower: Follower, cpus: frozenset[int]) -> None:
        if cpus and cpus != follower.cpus:
            follower.cpus = cpus
            self._send(RankSeen(follower.rank, cpus, follower.leader))

    def drop_ended(self) -> None:
        """The run ends with the launcher, even if that leaves workers behind."""
        lacks_launcher = self._workers is not None and read_status(self._leader_pid) is None
        ended = [each for each in self.running if each.has_ended or (lacks_launcher and not each.exit_status)]
        for follower in ended:
            self.running.remove(follower)
            self._send(RankLeft(follower.rank))
        if taken := [follower.exit_status.take() for follower in ended if follower.exit_status]:
            self._send(
                messages.FollowersEnded([each for each in taken if each is not None], taken.count(None))
            )

    def inspect(self, follower: Follower, now_s: float) -> None:
        """Which process it is by now, and on which CPUs."""
        if follower.leader == follower.rank:
            return
        follower.pid = busiest_process(follower.note.pid)
        self._tell_cpus(follower, bound_cpus(thread_ids(follower.pid)))
        program = program_of(follower.pid)
        if program in ("", self.leader_program):
            follower.odd_since_s = None
        elif follower.odd_since_s is None:
            follower.odd_since_s = now_s
        elif now_s - follower.odd_since_s > SETTLED_S and not follower.is_placed:
            if program not in self._by_program:
                self._by_program[program] = self.promote(follower)
            self.place(follower, self._by_program[program])

    def promote(self, follower: Follower) -> int | None:
        """Its rank, if it now has a watcher of its own."""
        if self._promoted >= MAX_PROMOTED or not self._start_watcher(follower):
            line = "some ranks differ from the observed ones, and are not tuned: use --observe all."
            self._send(messages.Noticed(Notice("sampling", line)))
            return None
        self._promoted += 1
        follower.leader, follower.is_placed = follower.rank, True
        return follower.rank

    def place(self, follower: Follower, leader: int | None) -> None:
        """Ranks that have not been looked at go with most of those of their program that have."""
        follower.is_placed = True
        self._assign(follower, leader)
        votes = Counter(each.leader for each in self.running if each.is_placed and each.odd_since_s is None)
        if votes and (usual := votes.most_common(1)[0][0]) != self._usual:
            self._usual = usual
            for other in self.running:
                if not other.is_placed:
                    self._assign(other, usual)

    def _assign(self, follower: Follower, leader: int | None) -> None:
        if follower.leader not in (leader, follower.rank):
            follower.leader = leader
            self._send(RankSeen(follower.rank, follower.cpus, leader))

    def _seek_marks(self, leader_pid: int) -> None:
        """A program may make its marks on one rank alone."""
        if self.running and not has_marks(leader_pid):
            marked = next((each for each in self.running if has_marks(each.pid)), None)
            if marked and (marked.leader == marked.rank or self.promote(marked) is not None):
                self._marks_s = []
