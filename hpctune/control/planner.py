"""Makes the job's rounds on the first node, from the tuner's wishes and what the account allows.

docs/tuning.md describes the five steps of `next_round` in the same order.
"""

import math
import random
from itertools import islice, pairwise, takewhile

import numpy as np

from hpctune.control.account.job import Account
from hpctune.control.account.region import BOUND_SIGMAS
from hpctune.control.budget import Budget
from hpctune.model.plan import JobState, RegionSettings, Round
from hpctune.model.settings import OWN_SETTING, CallPath, Grid
from hpctune.policies.tuner import Outlook, RegionOutlook, Settings, Tuner

AGE_SHARE = 0.16  # A round lasts this share of the time for which the present phases have run.
# Planning a round takes milliseconds from the job, and measuring it takes longer the more slots it has.
MIN_SLOTS, MAX_SLOTS = 6, 300
MIN_ROUND_S, MAX_ROUND_S = 1.8, 120.0
MAX_WISHES = 12
MIN_SPACING = 6  # References are at least this many slots apart.
LOOKAHEAD_SLOTS = 25  # The spacing of references is chosen for a job that ends so many slots from now.
SPENDING_SHARE = 0.7  # Spare time or debt is spread over this share of the time so far.
AUDIT_SHARE = 0.02  # During a round, the budget is checked whenever the job has grown by this share.


class Planner:
    keeps_slots_even = False  # Otherwise their length follows what the account needs.

    def __init__(self, tuner: Tuner, account: Account, grid: Grid) -> None:
        self.tuner, self._account, self._grid = tuner, account, grid
        self._chance = random.Random(tuner.seed)
        self._worst_loss = 0.0  # of the latest base that was tuned
        self._audited_s = 0.0
        self._lowest_spare_s = 0.0  # that the present round was planned to reach

    def is_overspending(self, state: JobState) -> bool:
        """This happens when a region returns after a pause, or when long windows become common."""
        if state.elapsed_s < (1 + AUDIT_SHARE) * self._audited_s:
            return False
        self._audited_s, budget = state.elapsed_s, Budget(self._account, self._grid, state)
        tolerance_s = budget.std_s + AUDIT_SHARE * self._account.max_loss * state.elapsed_s
        return budget.spare_s({}, 0.0) < min(0.0, self._lowest_spare_s) - tolerance_s

    def next_round(self, state: JobState, slot_s: float, running: set[CallPath], is_check: bool) -> Round:
        """A check is a short round, whose reference shows whether a shift in pace has changed the loss."""
        regions, budget = self._account.regions, Budget(self._account, self._grid, state)
        shares = {path: max(each.get(path, 0.0) for each in budget.shares) for path in sorted(running)}

        # 1. Length
        age_slots = sum(regions[path].phase_s for path in shares) / max(sum(shares.values()), 0.1) / slot_s
        fewest = wanted = MIN_SLOTS
        if not is_check and age_slots > MIN_SLOTS:
            fewest = max(MIN_SLOTS, round(MIN_ROUND_S / slot_s))
            wanted = max(fewest, int(min(AGE_SHARE * age_slots, MAX_ROUND_S / slot_s, MAX_SLOTS)))

        # 2. Allowed loss
        outlook = self._outlook(state, budget, slot_s, wanted, running)

        # 3. Base
        wishes = list(islice(self.tuner.bases(outlook), MAX_WISHES))
        lengths = [max(fewest, wanted // parts) for parts in (1, 3, 9)]
        base, slot_count = self._affordable_base(budget, wishes, slot_s, lengths)
        is_tuned = any(base.values())

        # 4. Trials. A job that is saving up for a measured base tries only settings that it could run sooner.
        covered_loss = budget.covered_loss(slot_count * slot_s)
        is_saving_up = any(
            budget.has_measured(wish) and budget.worst_loss(wish) > max(0.0, covered_loss)
            for wish in takewhile(lambda wish: wish != base, wishes)
        )
        highest_loss = covered_loss if is_saving_up else math.inf
        trials = self._affordable_trials(budget, outlook, base, slot_count, highest_loss)

        # 5. References
        references = []
        trials_worst_s = slot_s * sum(map(budget.worst_loss, trials))
        if is_tuned:
            self._worst_loss = budget.worst_loss(base)
            spacing = self._spacing(budget, outlook, shares, age_slots)
            references = self._draw_references(slot_count, spacing)
        elif trials:
            # The base is the reference, so the round can end with its trials, once it has paid for them.
            needed = min(slot_count, 2 * len(trials) + 2)
            room_s = budget.room_for_trials_s(base, needed * slot_s + budget.tail_s)
            if room_s >= trials_worst_s:
                slot_count = needed
        elif age_slots < MIN_SLOTS:  # The tuner needs only the power of a new phase.
            slot_count = 2

        self._audited_s = state.elapsed_s
        self._lowest_spare_s = budget.spare_s({}, 0.0) - trials_worst_s
        free = [slot for slot in range(1, slot_count - 1) if slot not in references]
        trial_slots = self._chance.sample(free, len(trials))
        settings = self._settings_by_region(base, trials)
        return Round(state.now_s + state.lead_s, slot_s, slot_count, references, trial_slots, settings)

    def _settings_by_region(self, base: Settings, trials: list[Settings]) -> list[RegionSettings]:
        return [
            RegionSettings(
                path,
                base.get(path, OWN_SETTING),
                [trial.get(path, base.get(path, OWN_SETTING)) for trial in trials],
                region.phase_since_s,
                needs_windows=region.is_remote,
            )
            for path, region in self._account.regions.items()
        ]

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
        self, budget: Budget, wishes: list[Settings], slot_s: float, lengths: list[int]
    ) -> tuple[Settings, int]:
        """The first wish that the job can afford for any of these numbers of slots, with the first such."""
        for place, base in enumerate(wishes):
            if place > 0 and not any(base.values()):
                continue
            for slot_count in dict.fromkeys(lengths):
                if budget.room_s(base, slot_count * slot_s + budget.tail_s) >= 0:
                    return base, slot_count
        return {}, lengths[-1]

    def _affordable_trials(
        self, budget: Budget, outlook: Outlook, base: Settings, slots: int, highest_loss: float
    ) -> list[Settings]:
        """A trial must be affordable at its worst case, even if the job ends in the middle of the round."""
        round_s = slots * outlook.slot_s + budget.tail_s
        left = min(budget.room_for_trials_s(base, each) for each in (round_s / 2, round_s)) / outlook.slot_s
        most = slots // 3 if any(base.values()) else slots // 2
        if min(left, highest_loss) <= 0:
            return []
        trials = []
        for trial in self.tuner.trials(outlook, base, most, min(left, highest_loss))[:most]:
            if (worst_loss := budget.worst_loss(trial)) <= min(left, highest_loss):
                left -= worst_loss
                trials.append(trial)
        return trials

    def _spacing(
        self, budget: Budget, outlook: Outlook, shares: dict[CallPath, float], age_slots: float
    ) -> float:
        """The slots for each reference. References save nothing, but with fewer the margin is wider."""
        noise = math.hypot(*(share * self._account.regions[path].noise for path, share in shares.items()))
        slots = age_slots + LOOKAHEAD_SLOTS
        later_s = LOOKAHEAD_SLOTS * outlook.slot_s
        spacings = np.geomspace(MIN_SPACING, 2 * math.sqrt(slots), 16)
        margins = BOUND_SIGMAS * noise * np.sqrt(self._account.correlation * spacings / slots)
        tuned_shares = 1 - 1 / spacings
        losses = (budget.earned_s(later_s) / (outlook.elapsed_s + later_s) - margins) / tuned_shares
        return float(spacings[np.argmax(tuned_shares * self.tuner.savings_within(losses))])

    def _draw_references(self, slot_count: int, spacing: float) -> list[int]:
        """One at random in each part of the round, so that none can line up with program or tuner."""
        count = max(1, round(slot_count / spacing))
        edges = [1 + (slot_count - 2) * part // count for part in range(count + 1)]
        return [self._chance.randrange(start, end) for start, end in pairwise(edges)]
