"""Makes the job's rounds on the first node, from the tuner's wishes and what the account allows."""

import math
import random
from itertools import islice, pairwise

from hpctune.control.account.job import Account
from hpctune.control.account.region import BOUND_SIGMAS
from hpctune.control.budget import Budget
from hpctune.model.plan import JobState, RegionSettings, Round
from hpctune.model.settings import OWN_SETTING, CallPath, Grid
from hpctune.policies.tuner import Outlook, RegionOutlook, Settings, Tuner

MIN_SLOTS = 6
AGE_SHARE = 0.12  # A round lasts this share of the time for which the present phases have run,
MAX_ROUND_S = 120.0  # up to this.
MAX_WISHES = 8  # for a base, of which the first that the job can afford is taken
MIN_SPACING = 6  # slots for each reference
SPENDING_SHARE = 0.7  # Spare time or debt is spread over this share of the time so far.
AUDIT_SHARE = 0.02  # During a round, the budget is checked whenever the job has grown by this share.


class Planner:
    def __init__(self, tuner: Tuner, account: Account, grid: Grid) -> None:
        self.tuner, self._account, self._grid = tuner, account, grid
        self._chance = random.Random(tuner.seed)
        self._worst_loss = 0.0  # of the latest base that was tuned
        self._audited_s = self._spare_s = 0.0

    def is_overspending(self, state: JobState) -> bool:
        """As when a region returns after a pause, or long windows become common."""
        if state.elapsed_s < (1 + AUDIT_SHARE) * self._audited_s:
            return False
        self._audited_s, budget = state.elapsed_s, Budget(self._account, self._grid, state)
        tolerance_s = budget.doubt_s + AUDIT_SHARE * self._account.max_loss * state.elapsed_s
        return budget.spare_s({}, 0.0) < min(0.0, self._spare_s) - tolerance_s

    def next_round(self, state: JobState, slot_s: float, running: set[CallPath], is_check: bool) -> Round:
        """A check is a short round, whose reference shows whether a shift in pace has changed the loss."""
        regions, budget = self._account.regions, Budget(self._account, self._grid, state)
        self._audited_s, self._spare_s = state.elapsed_s, budget.spare_s({}, 0.0)
        shares = {path: max(each.get(path, 0.0) for each in budget.shares) for path in sorted(running)}
        age_slots = sum(regions[path].phase_s for path in shares) / max(sum(shares.values()), 0.1) / slot_s
        wanted = max(MIN_SLOTS, 0 if is_check else int(min(AGE_SHARE * age_slots, MAX_ROUND_S / slot_s)))

        outlook = self._outlook(state, budget, slot_s, wanted, running)
        wishes = list(islice(self.tuner.bases(outlook), MAX_WISHES))
        base, slot_count = self._affordable_base(budget, wishes, slot_s, wanted)
        # A job that cannot yet afford a base that it wants saves up for it, and spends nothing on trials.
        is_saving_up = not any(base.values()) and any(any(wish.values()) for wish in wishes)
        trials = [] if is_saving_up else self._affordable_trials(budget, outlook, base, slot_count)
        references = []
        if any(base.values()):
            self._worst_loss = budget.worst_loss(base)
            references = self._draw_references(slot_count, self._spacing(base, shares, age_slots))
        elif trials:  # The base is the reference, so the round can end with its trials.
            slot_count = min(slot_count, 2 * len(trials) + 2)
        elif age_slots < MIN_SLOTS:  # The tuner needs only the power of a new phase.
            slot_count = 2
        free = [slot for slot in range(1, slot_count - 1) if slot not in references]
        settings = [
            RegionSettings(
                path,
                base.get(path, OWN_SETTING),
                [trial.get(path, base.get(path, OWN_SETTING)) for trial in trials],
                region.phase_since_s,
                needs_windows=region.is_remote,
            )
            for path, region in regions.items()
        ]
        trial_slots = self._chance.sample(free, len(trials))
        return Round(state.now_s + state.lead_s, slot_s, slot_count, references, trial_slots, settings)

    def _outlook(
        self, state: JobState, budget: Budget, slot_s: float, slot_count: int, running: set[CallPath]
    ) -> Outlook:
        round_s = slot_count * slot_s
        even_loss = budget.even_loss(max(SPENDING_SHARE * state.elapsed_s, 2 * round_s), self._worst_loss)
        return Outlook(
            {
                path: RegionOutlook(path in running, region.measured_settings, region.unmeasured_loss)
                for path, region in self._account.regions.items()
            },
            budget.shares,
            allowed_loss=even_loss,
            bold_loss=budget.even_loss(round_s, self._worst_loss),
            elapsed_s=state.elapsed_s,
            slot_s=slot_s,
            offset_w=state.offset_w,
            worst_case=state.worst_case,
            are_coupled=state.side_by_side,
        )

    def _affordable_base(
        self, budget: Budget, wishes: list[Settings], slot_s: float, wanted: int
    ) -> tuple[Settings, int]:
        """The first wish that the job can afford for the whole round, a third of it or a ninth."""
        shorter = max(MIN_SLOTS, wanted // 3)
        for base in wishes:
            for slot_count in dict.fromkeys((wanted, shorter, max(MIN_SLOTS, wanted // 9))):
                if budget.room_s(base, slot_count * slot_s + budget.tail_s) >= 0:
                    return base, slot_count
        return {}, shorter

    def _affordable_trials(
        self, budget: Budget, outlook: Outlook, base: Settings, slots: int
    ) -> list[Settings]:
        """A trial must be affordable at its worst case."""
        left = budget.room_for_trials_s(base, slots * outlook.slot_s + budget.tail_s) / outlook.slot_s
        most = slots // 3 if any(base.values()) else slots // 2
        trials = []
        for trial in self.tuner.trials(outlook, base, most, left)[:most]:
            if (worst_loss := budget.worst_loss(trial)) <= left:
                left -= worst_loss
                trials.append(trial)
        return trials

    def _spacing(self, base: Settings, shares: dict[CallPath, float], age_slots: float) -> float:
        """It balances the saving that references forgo against the doubt that is held back without them."""
        noise = math.hypot(*(share * self._account.regions[path].noise for path, share in shares.items()))
        margin = BOUND_SIGMAS * max(1e-4, noise * math.sqrt(self._account.correlation))
        cost = self.tuner.reference_cost(base)
        return max(MIN_SPACING, math.pow(2 * cost * math.sqrt(2 * age_slots) / margin, 2 / 3))

    def _draw_references(self, slot_count: int, spacing: float) -> list[int]:
        """One at random in each part of the round, so that none can line up with program or tuner."""
        count = max(1, round(slot_count / spacing))
        edges = [1 + (slot_count - 2) * part // count for part in range(count + 1)]
        return [self._chance.randrange(start, end) for start, end in pairwise(edges)]
