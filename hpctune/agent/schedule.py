"""The agent's periodic work: when it reads the meters, lets the control core decide, and writes its files."""

import time

from hpctune.agent.node import NodeRun
from hpctune.model.plan import BEAT_S, SLOT_S, beat_s
from hpctune.proc_stat import read_status

EARLY_S = 0.025
SETTLED_S = 60.0  # After this long, meters are read and files are written less often.
FIRST_POWER_RATE_HZ, SETTLED_POWER_RATE_HZ = 10.0, 2.0
# A tuned node also reads its meters at every switch of the clocks, and each wake-up costs it some saving.
TUNED_DETAIL_S = 5.0  # It logs at the first rate for this long, so that a very short run has a curve too.
SETTLED_TUNED_POWER_RATE_HZ = 1.0
FIRST_FLUSH_PERIOD_S, SETTLED_FLUSH_PERIOD_S = 5.0, 30.0
SAVE_PERIOD_S = 300.0
SUSPENDED_AFTER_S = 1.5  # A wake-up that comes this late shows that the agent was stopped.


def power_rate_hz(age_s: float, *, is_tuned: bool, meter_lag_s: float) -> float:
    """How often the power log gets a row, unless the user has said."""
    if age_s >= SETTLED_S:
        return SETTLED_TUNED_POWER_RATE_HZ if is_tuned else SETTLED_POWER_RATE_HZ
    # A counter with no lag loses nothing between readings. Other meters need them while the tuner learns.
    if is_tuned and not meter_lag_s and age_s >= TUNED_DETAIL_S:
        return 1 / BEAT_S
    return FIRST_POWER_RATE_HZ


class Schedule:
    """`pid` is one of the job's programs, which shows whether the job is stopped."""

    def __init__(self, node: NodeRun, pid: int) -> None:
        self._node, self._pid = node, pid
        self._wall_offset_s = time.time() - time.monotonic()
        now_s = self.start_s = self._awake_s = self._saved_s = time.monotonic()
        self._next_beat_s = self._next_multiple_s(now_s, BEAT_S)
        self._next_sample_s = self._next_multiple_s(now_s, 1 / self._power_rate_hz(0.0))
        self._next_flush_s = self._next_beat_s + BEAT_S
        self._times_seen_stopped = 0

    @property
    def due_s(self) -> float:
        return min(self._next_beat_s, self._next_sample_s, self._node.driver.next_switch_s)

    def act(self, due_s: float, has_one_watcher: bool) -> None:
        """Does whatever is due, after a wait that was to end at `due_s`."""
        now_s = time.monotonic()
        age_s = now_s - self.start_s
        # A lone watcher's messages come just before the beat, so one wake-up can serve for both.
        soon_s = now_s + EARLY_S if has_one_watcher else now_s
        due_beat_s = self._take_beat_s(soon_s, age_s)
        rate_hz = self._power_rate_hz(age_s)
        are_samples_sparse = rate_hz * BEAT_S <= 1
        sampled_s = soon_s if are_samples_sparse else now_s
        is_sample_due = sampled_s >= self._next_sample_s
        if due_beat_s or (is_sample_due and are_samples_sparse):
            self._look_for_stop()
        # Slurm stops the agent together with the job, whereas Ctrl-Z stops the job alone.
        if now_s - max(due_s, self._awake_s) > SUSPENDED_AFTER_S or self._times_seen_stopped > 1:
            self._node.suspend(self._awake_s)
        self._awake_s = now_s
        if is_sample_due:
            self._next_sample_s = self._next_multiple_s(sampled_s, 1 / rate_hz)
            self._node.power.sample(time.monotonic())
        self._node.settle(due_beat_s)
        if due_beat_s and due_beat_s + SLOT_S > self._next_flush_s:
            self._write_files(due_beat_s, now_s)

    def _take_beat_s(self, now_s: float, age_s: float) -> float | None:
        """The time of the beat that is due, if one is."""
        if now_s < self._next_beat_s:
            return None
        latest_s = max(self._next_beat_s, self._next_multiple_s(now_s, BEAT_S) - BEAT_S)
        self._next_beat_s = self._next_multiple_s(now_s, beat_s(age_s))
        return latest_s

    def _look_for_stop(self) -> None:
        status = read_status(self._pid)
        self._times_seen_stopped = self._times_seen_stopped + 1 if status and status.state == b"T" else 0

    def _write_files(self, due_beat_s: float, now_s: float) -> None:
        period_s = SETTLED_FLUSH_PERIOD_S if now_s - self.start_s > SETTLED_S else FIRST_FLUSH_PERIOD_S
        self._next_flush_s = self._next_multiple_s(due_beat_s + SLOT_S, period_s)
        self._node.flush()
        if now_s - self._saved_s > SAVE_PERIOD_S:
            self._saved_s = now_s
            self._node.save_learned()

    def _power_rate_hz(self, age_s: float) -> float:
        node = self._node
        return node.options.power_rate or power_rate_hz(
            age_s, is_tuned=node.driver.core.holds_knobs, meter_lag_s=node.power.meters.lag_s
        )

    def _next_multiple_s(self, now_s: float, period_s: float) -> float:
        """By the wall clock, so that all nodes wake together and the job is interrupted only once."""
        return now_s + period_s - (now_s + 1e-4 + self._wall_offset_s) % period_s + 1e-4
