"""What the job can still afford to lose, at one moment."""

import math

from hpctune.control.account.job import Account
from hpctune.control.account.region import BOUND_SIGMAS, Loss
from hpctune.model.plan import JobState, beat_s
from hpctune.model.settings import Grid
from hpctune.policies.tuner import Settings

START_SHARE = 0.2  # This share of the bound is open while hpctune's own start is still being paid off.
REACTION_S = 1.5  # A new phase is noticed late, so this much time at the worst case is held in reserve.
SHORT_JOB_S = 30.0  # A job has until this age to build up its reserve,
ADVANCE_S = 0.2  # and until then it may risk this much on trials before it has earned it.
# A job in debt puts by a share of what it earns, which grows with the debt. A debt that is small against both
# the noise and the job's length is mostly luck, and is not worth a stop.
MAX_REPAID_SHARE = 0.5
LARGE_DEBT_SIGMAS, LARGE_DEBT_SHARE = 2.0, 0.005


class Budget:
    def __init__(self, account: Account, grid: Grid, state: JobState) -> None:
        self._account, self._grid, self._state = account, grid, state
        # A base goes on after its round, until the next has been planned and has reached every node.
        self.tail_s = beat_s(state.elapsed_s) + state.lead_s
        self._reaction_s = REACTION_S + state.lead_s
        self.shares = account.recent_shares()
        self._losses = account.losses()
        own_s = max(loss.upper_s(BOUND_SIGMAS) for loss in self._losses)
        self._elsewhere_s = max(0.0, state.surely_lost_s - own_s)  # Another node has lost this much more.
        self.std_s = max(math.sqrt(loss.variance_s2) for loss in self._losses)

    def earned_s(self, later_s: float) -> float:
        """The time that tuning may have cost, so many seconds from now."""
        state = self._state
        allowed_s = self._account.max_loss * (state.elapsed_s + later_s)
        overhead_s = state.overhead_s + state.overhead_share * later_s
        return max(allowed_s - overhead_s, START_SHARE * allowed_s) - self._elsewhere_s

    def _still_to_earn_s(self, later_s: float) -> float:
        return max(0.0, self.earned_s(SHORT_JOB_S - self._state.elapsed_s) - self.earned_s(later_s))

    def _reserve_s(self, worst_loss: float, later_s: float) -> float:
        return max(0.0, self._reaction_s * worst_loss - self._still_to_earn_s(later_s))

    def spare_s(self, base: Settings, seconds: float) -> float:
        """What is left after that much more time at these settings. Less than zero is debt."""
        return self._left_s(base, seconds, self._reserve_s(self.worst_loss(base), seconds))

    def _left_s(self, base: Settings, seconds: float, reserve_s: float) -> float:
        account, worst_case, used_s = self._account, self._state.worst_case, 0.0
        forecasts = {
            path: account.regions[path].forecast(setting, worst_case.loss(self._grid, setting))
            for path, setting in base.items()
            if setting
        }
        for loss, shares in zip(self._losses, self.shares, strict=True):
            more = account.summed((each, shares.get(path, 0.0) * seconds) for path, each in forecasts.items())
            total = Loss(*(so_far + further for so_far, further in zip(loss, more, strict=True)))
            used_s = max(used_s, total.upper_s(BOUND_SIGMAS, reserve_s))
        return self.earned_s(seconds) - used_s

    def room_s(self, base: Settings, seconds: float) -> float:
        """A round is allowed unless this is negative. A job in debt must put time by to pay it off."""
        large_debt_s = min(LARGE_DEBT_SIGMAS * self.std_s, LARGE_DEBT_SHARE * self._state.elapsed_s)
        debt_s = max(0.0, -self.spare_s({}, 0.0))
        repaid_share = MAX_REPAID_SHARE * min(1.0, debt_s / max(large_debt_s, 1e-9))
        return self.spare_s(base, seconds) - min(0.0, self.spare_s({}, repaid_share * seconds))

    def room_for_trials_s(self, base: Settings, seconds: float) -> float:
        """Trials seldom cost their worst case, so they may use the reserve, and a young job may borrow."""
        advance_s = min(ADVANCE_S, self._still_to_earn_s(seconds))
        return max(self.room_s(base, seconds), self._left_s(base, seconds, reserve_s=0.0) + advance_s)

    def covered_loss(self, seconds: float) -> float:
        """The highest worst case of a base whose reserve the job will have saved up by then."""
        return (self.spare_s({}, seconds) + self._still_to_earn_s(seconds)) / self._reaction_s

    def has_measured(self, base: Settings) -> bool:
        regions = self._account.regions
        return all(setting in regions[path].measured_settings for path, setting in base.items() if setting)

    def worst_loss(self, settings: Settings) -> float:
        """The largest share of the job's time that these settings can cost."""
        losses = {
            path: self._state.worst_case.loss(self._grid, setting) for path, setting in settings.items()
        }
        return max(
            sum(shares.get(path, 0.0) * loss for path, loss in losses.items()) for shares in self.shares
        )

    def even_loss(self, horizon_s: float, worst_loss: float) -> float:
        """The share of the time that would use the budget up over that horizon."""
        elapsed_s = max(self._state.elapsed_s, 1e-3)
        # The standard deviation of the loss goes on growing, about as the square root of the time.
        sigmas = BOUND_SIGMAS * math.sqrt(1 + horizon_s / elapsed_s)
        used_s = max(loss.upper_s(sigmas, self._reserve_s(worst_loss, horizon_s)) for loss in self._losses)
        return (self.earned_s(horizon_s) - used_s) / horizon_s
