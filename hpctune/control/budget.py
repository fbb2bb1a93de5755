"""What the job can still afford to lose, at one moment."""

import math

from hpctune.control.account.job import Account
from hpctune.control.account.region import BOUND_SIGMAS, Loss
from hpctune.model.plan import JobState, beat_s
from hpctune.model.settings import Grid
from hpctune.policies.tuner import Settings

START_SHARE = 0.2  # of the bound, which is open to tuning while hpctune's own start is still being paid off
OVERDRAFT_SHARE = 0.2  # of the bound, by which the worst case of a round's trials may pass it
AIM_SIGMAS = 3.2  # The tuner aims a little below the bound, so that it is seldom overruled.
# A new phase is noticed late, so this much time at the worst case is held in reserve,
REACTION_S = 2.0
RESERVE_SHARE = 0.3  # up to this share of the budget.


class Budget:
    def __init__(self, account: Account, grid: Grid, state: JobState) -> None:
        self._account, self._grid, self._state = account, grid, state
        # A base goes on after its round, until the next has been planned and has reached every node.
        self.tail_s = beat_s(state.elapsed_s) + state.lead_s
        self.shares = account.recent_shares()
        self._losses = account.losses()
        own_s = max(loss.upper_s(BOUND_SIGMAS) for loss in self._losses)
        self._elsewhere_s = max(0.0, state.surely_lost_s - own_s)  # what another node has lost on top
        self.doubt_s = max(math.sqrt(loss.variance_s2) for loss in self._losses)

    def _earned_s(self, later_s: float) -> float:
        """The time that tuning may have cost, so many seconds from now."""
        state = self._state
        allowed_s = self._account.max_loss * (state.elapsed_s + later_s)
        overhead_s = state.overhead_s + state.overhead_share * later_s
        return max(allowed_s - overhead_s, START_SHARE * allowed_s) - self._elsewhere_s

    def _reserve_s(self, worst_loss: float) -> float:
        most_s = RESERVE_SHARE * max(0.0, self._earned_s(0.0))
        return min(most_s, (REACTION_S + self._state.lead_s) * worst_loss)

    def spare_s(self, base: Settings, seconds: float) -> float:
        """What is left after that much more time at these settings. Less than zero is debt."""
        account, worst_case, used_s = self._account, self._state.worst_case, 0.0
        forecasts = {
            path: account.regions[path].forecast(setting, worst_case.loss(self._grid, setting))
            for path, setting in base.items()
            if setting
        }
        reserve_s = self._reserve_s(self.worst_loss(base))
        for loss, shares in zip(self._losses, self.shares, strict=True):
            more = account.summed((each, shares.get(path, 0.0) * seconds) for path, each in forecasts.items())
            total = Loss(*(so_far + further for so_far, further in zip(loss, more, strict=True)))
            used_s = max(used_s, total.upper_s(BOUND_SIGMAS, reserve_s))
        return self._earned_s(seconds) - used_s

    def room_s(self, base: Settings, seconds: float) -> float:
        """A round is allowed unless this is negative. Debt must be paid off at half speed or faster."""
        return self.spare_s(base, seconds) - min(0.0, self.spare_s({}, seconds / 2))

    def room_for_trials_s(self, base: Settings, seconds: float) -> float:
        if self.spare_s({}, 0.0) < 0:
            return self.room_s(base, seconds)
        return self.room_s(base, seconds) + OVERDRAFT_SHARE * self._account.max_loss * self._state.elapsed_s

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
        # The doubt about the loss goes on growing, about as the square root of the time.
        sigmas = AIM_SIGMAS * math.sqrt(1 + horizon_s / elapsed_s)
        used_s = max(loss.upper_s(sigmas, self._reserve_s(worst_loss)) for loss in self._losses)
        return (self._earned_s(horizon_s) - used_s) / horizon_s
