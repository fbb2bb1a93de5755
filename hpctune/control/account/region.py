"""The account of one region."""

import math
from typing import NamedTuple

import numpy as np

from hpctune.control.account.contrasts import Contrasts, Floats, Timing, contrasts, power_series, time_series
from hpctune.control.account.tally import Tally
from hpctune.control.account.unmeasured import Unmeasured
from hpctune.control.account.windows import CAPS, SettingEffect, Shift, WindowLog
from hpctune.model.account import Entry
from hpctune.model.plan import Observation, RegionSettings, Round
from hpctune.model.settings import OWN_SETTING, Setting
from hpctune.policies.tuner import RoundResult, SettingComparison

BOUND_SIGMAS = 2.4  # So many standard deviations of the measured loss count against the bound.
SURPRISE_SIGMAS = 3.0
SURPRISES_FOR_A_PHASE = 2  # in a row
COOLING_GAIN = 0.06  # of the power saved. A chip cools too slowly for neighbouring slots to show it.
UNMEASURED_POWER_STD = 0.15  # as a share of the joules at settings whose power was never compared
# The cap is chosen for a job of at least so many slots, with a reference in so many, at such a worst case.
USUAL_SLOTS, USUAL_SPACING, USUAL_WORST_LOSS = 400, 10, 0.25


class Loss(NamedTuple):
    """Seconds by which the job is longer for having been tuned."""

    measured_s: float
    variance_s2: float
    unmeasured_s: float  # The rest of the loss lies between zero and this.
    worst_s: float  # of all of it

    def upper_s(self, sigmas: float, reserve_s: float = 0.0) -> float:
        """Bad luck in the comparisons and a need for the reserve are unlikely to come together."""
        margin_s = math.hypot(sigmas * math.sqrt(self.variance_s2), reserve_s)
        physical_s = max(self.worst_s, self.measured_s)
        # A gain in speed may be luck, so it buys nothing.
        return min(max(0.0, self.measured_s) + self.unmeasured_s + margin_s, physical_s)


class RegionAccount:
    def __init__(self, first: Observation) -> None:
        self.log = WindowLog(first)
        self.is_remote = False  # Its windows come from another node.
        self.node_s = 0.0  # in the region, with each rank counted for its share of the node
        self.phase_since_s = 0.0
        self.phase_s = self.silent_s = 0.0  # the region's own time since then, and since the last window
        self.surprises = 0  # references in a row that differed from those before them
        self.placebos: dict[int, float] = {}  # of the latest round, in seconds
        self.stretches: dict[Setting, float] = {}  # by which the latest round shows each to slow, at least
        self._time, self._power, self._unmeasured = Tally(len(CAPS)), Tally(1), Unmeasured()
        self._cap = len(CAPS) - 1  # an index
        self._effects = {OWN_SETTING: SettingEffect()}

    @property
    def seconds(self) -> float:
        return self._unmeasured.seconds

    @property
    def noise(self) -> float:
        """The standard deviation of one comparison, as a share of the time."""
        return math.sqrt(self._time.variance[self._cap])

    @property
    def measured_settings(self) -> list[Setting]:
        return [setting for setting, sums in self._time.settings.items() if sums.is_current]

    @property
    def loss_sigmas(self) -> float:
        """The present phase's measured loss, in its standard deviations."""
        total = self._time.phase_total()
        std_s = self.noise * math.sqrt(total.squared_weights)
        return float(total.effect[self._cap]) / std_s if std_s else 0.0

    def spend(self, seconds: float, worst_s: float) -> None:
        """Time in the region, whether or not windows cover it."""
        self._unmeasured.spend(seconds, worst_s)
        self.phase_s += seconds
        self.silent_s += seconds

    def add(self, observation: Observation, base: Setting) -> None:
        if (observation.source, observation.unit) != (self.log.source, self.log.unit):
            self.log = WindowLog(observation)
        window = self.log.add(observation, base, self._effects)
        self._unmeasured.add(window)
        self.silent_s = 0.0
        tuned = [(setting, share) for setting, share in observation.time_shares if setting and share > 0]
        for setting, share in tuned:
            self._power.settings[setting].exposure += share * observation.seconds
            if not window.is_long:
                sums = self._time.settings[setting]
                sums.exposure += share * window.usual_s
                sums.worst_s += share / sum(each for _, each in tuned) * observation.worst_s

    def note_pace_shift(self, shift: Shift) -> None:
        """The clocks may be to blame, so each setting must be compared again before it is trusted."""
        self._unmeasured.charge_slowdown(self.log.heard_s - shift.since_s, shift.ratio)
        self._time.expire()
        self.surprises = 1

    def start_phase(self, since_s: float) -> None:
        """The region has changed its nature, so nothing that was measured holds for the time since."""
        for window in self.log.windows:
            if window.observation.end_s > since_s:
                self._unmeasured.withdraw(window)
        self.log.windows.clear()
        self._effects = {OWN_SETTING: SettingEffect()}
        self.log.forget_shifts()
        self._time.start_phase()
        self._power.start_phase()
        self.phase_since_s, self.phase_s, self.surprises = since_s, 0.0, 0

    def forget_power(self) -> None:
        """The settings will draw other power from now on, which must not pass for another phase."""
        self._effects = {OWN_SETTING: self._effects[OWN_SETTING]}
        self.log.forget_power()

    def measure(self, round_: Round, settings: RegionSettings, timing: Timing) -> RoundResult | None:
        """Enter the round's comparisons. The result is for the tuner."""
        base, probes = settings.base, {slot: round_.setting_in(slot, settings) for slot in round_.probe_slots}
        windows = self.log.take_windows({base, *probes.values()})
        self.placebos, self.stretches = {}, {}
        if not windows:
            self.surprises = 0
            return None
        seconds = sum(window.observation.seconds for window in windows)
        usual_pace = float(np.mean([window.usual_pace for window in windows]))
        time = contrasts(time_series(windows, usual_pace, round_, timing), round_.slot_count, probes, base)
        power = contrasts(power_series(windows, round_, timing), round_.slot_count, probes, base)
        if time:
            self._enter_time(time, base, seconds, round_.slot_s)
        if power:
            self._power.add(power, base)
        if time and power:
            self._note_effects(time, power, base)
        if self.surprises >= SURPRISES_FOR_A_PHASE:
            self.start_phase(self.log.heard_s)
        if not time or not power:
            return None
        watts = float(power.base_level[0])
        return RoundResult(
            base,
            self.log.unit,
            seconds,
            pace=usual_pace * float(time.base_level[-1]),
            watts=watts,
            comparisons=[self._comparison(each, time, power) for each in time.probes if each in power.probes],
            time_variance=float(self._time.typical_variance[-1]),
            outlier_variance=float(self._time.outlier_variance[-1]),
            power_variance=float(self._power.variance[0]) / watts**2,
        )

    def _enter_time(self, time: Contrasts, base: Setting, seconds: float, slot_s: float) -> None:
        surprise = self._time.add(time, base)
        is_surprising = surprise is not None and abs(surprise[-1]) > SURPRISE_SIGMAS
        self.surprises = self.surprises + 1 if is_surprising else 0
        if is_surprising:
            self._time.expire()
        self._cap = self._best_cap(slot_s)
        self.placebos = {slot: seconds * value[self._cap] for slot, value in time.placebos.items()}
        margin = math.sqrt(self._time.variance[-1])
        for setting in time.probes:
            ratio = time.mean_ratio(setting)
            if not base:
                self.stretches[setting] = ratio - margin
            elif not setting:
                self.stretches[base] = 1 / ratio - margin

    def _note_effects(self, time: Contrasts, power: Contrasts, base: Setting) -> None:
        """Each trial's effect is chained to the base's, so that their difference is as it was measured."""
        against_base = {
            setting: SettingEffect(time.mean_ratio(setting), float(power.probes[setting].mean()))
            for setting in time.probes.keys() & power.probes.keys()
        }
        if base not in self._effects:
            if OWN_SETTING not in against_base:
                return
            own, reference = self._effects[OWN_SETTING], against_base[OWN_SETTING]
            self._effects[base] = SettingEffect(own.stretch / reference.stretch, own.watts - reference.watts)
        stretch, watts = self._effects[base]
        for setting, effect in against_base.items():
            self._effects[setting] = SettingEffect(stretch * effect.stretch, watts + effect.watts)

    def _best_cap(self, slot_s: float) -> int:
        """The one that would hold back least of a job twice as long as this. No measured loss has a say."""
        references = max(2 * self.seconds / slot_s, USUAL_SLOTS) / USUAL_SPACING
        worst = np.array([USUAL_WORST_LOSS])
        charges = [self._unmeasured.foreseen_loss(index, worst)[0] for index in range(len(CAPS))]
        held_back = BOUND_SIGMAS * np.sqrt(self._time.variance / references) + charges
        # Where they are nearly level, the highest cap hides least.
        return int(np.flatnonzero(held_back <= 1.1 * held_back.min())[-1])

    def _comparison(self, setting: Setting, time: Contrasts, power: Contrasts) -> SettingComparison:
        """At the highest cap, since the tuner weighs outliers in its own way."""
        log_times, log_powers = np.log(time.ratios(setting)), np.log(power.ratios(setting))
        return SettingComparison(setting, log_times, log_powers, time.gaps[setting])

    def loss(self) -> Loss:
        total = self._time.total()
        return Loss(
            float(total.effect[self._cap]),
            total.squared_weights * self.noise**2,
            self._unmeasured.charge_s(self._cap) + total.unmeasured_worst_s,
            self._unmeasured.worst_s,
        )

    def unmeasured_loss(self, worst_losses: Floats) -> Floats:
        return self._unmeasured.foreseen_loss(self._cap, worst_losses)

    def forecast(self, setting: Setting, worst_loss: float) -> Loss:
        """What each further second at this setting would add: its worst case, until it is measured."""
        sums = self._time.settings.get(setting)
        if sums is None or not sums.is_current:
            worst_loss = max(worst_loss, float(sums.latest[-1]) if sums else 0.0)
            return Loss(0.0, 0.0, worst_loss, worst_loss)
        unmeasured = float(self.unmeasured_loss(np.array([worst_loss]))[0])
        # Each round is measured anyway, so a setting is refused only for what it clearly costs.
        errors = np.sqrt(self._time.variance * sums.squared_weights) / sums.weights
        least = sums.effect - errors
        # The latest comparison alone may be the first sign of a new phase, so it is not taken for an outlier.
        least_latest = sums.latest[-1] - SURPRISE_SIGMAS * math.sqrt(self._time.typical_variance[-1])
        least_uncapped = max(least[-1], least_latest)
        measured = float(max(0.0, least[self._cap], least_uncapped - unmeasured))
        return Loss(measured, float(errors[self._cap]) ** 2, unmeasured, worst_loss)

    def entry(self, spent: Entry, correlation: float) -> Entry | None:
        """`spent` has the node's seconds and joules in the region. None if it was never tuned."""
        loss, power = self.loss(), self._power.total()
        if not (loss.worst_s or power.squared_weights) or spent.seconds <= 0 or self.seconds <= 0:
            return None
        scale = self.node_s / self.seconds  # The windows are one rank's, and the entry is the node's.
        lost_s = min(0.9 * spent.seconds, scale * (loss.measured_s + loss.unmeasured_s / 2))
        power_scale = scale / max(0.5, self._unmeasured.coverage)
        untuned_w = (spent.joules - power_scale * float(power.effect[0])) / spent.seconds
        sigma_j = power_scale * math.sqrt(correlation * power.squared_weights * self._power.variance[0])
        return Entry(
            spent.region,
            spent.seconds,
            spent.joules,
            lost_s=lost_s,
            saved_j=untuned_w * (spent.seconds - lost_s) - spent.joules,
            sigma_s=scale * math.sqrt(correlation * loss.variance_s2),
            sigma_j=sigma_j + UNMEASURED_POWER_STD * spent.joules * power.unmeasured / self.seconds,
            unmeasured_s=scale * loss.unmeasured_s / 2,
            cooling_j=COOLING_GAIN * max(0.0, untuned_w * spent.seconds - spent.joules),
        )
