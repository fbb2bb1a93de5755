"""Adds what one run learned to what earlier runs learned. These functions touch no file and no clock."""

from collections import Counter
from itertools import count

from msgspec.structs import replace

from hpctune.model.settings import CallPath, Setting
from hpctune.store.learned.records import Case, RegionMemory, StoredEvidence

MAX_CASES = 200  # of one program; those unused for longest go first
MAX_MAPS = 512  # of each policy in one case; likewise
MAX_PHASES = 8  # of one region; likewise
MAX_SETTINGS = 48  # of one phase; those with the least evidence go first
MAX_COMMANDS = 32  # of one case; the oldest go first
AGEING = 0.95  # the weight that stored evidence keeps when a run adds to it
SAME_PHASE_LOG_WATTS = 0.04
SAME_INPUT_LOG_TIME = 0.3
SAME_INPUT_LOG_WATTS = 0.1


def merged(cases: list[Case], new: Case) -> list[Case]:
    """`new` holds one run's own evidence, which is added to the case of that name. That case comes last."""
    old = next((case for case in cases if case.name == new.name), Case(new.name))
    renewed = {(q_map.path, q_map.local_rank) for q_map in new.q_maps}
    unmet = [q_map for q_map in old.q_maps if (q_map.path, q_map.local_rank) not in renewed]
    case = Case(
        new.name,
        is_named=new.is_named or old.is_named,
        memories=_merged_memories(old.memories, new.memories),
        q_maps=(new.q_maps + unmet)[:MAX_MAPS],
        runs=old.runs + new.runs,
        saved_j=old.saved_j + new.saved_j,
        # The new case must count as the latest, even if the clock of its node is behind.
        used_unix_s=max([new.used_unix_s, *(case.used_unix_s + 1e-3 for case in cases)]),
        runtime_s=new.runtime_s or old.runtime_s,
        commands=list(dict.fromkeys(new.commands + old.commands))[:MAX_COMMANDS],
    )
    others = sorted((other for other in cases if other is not old), key=lambda other: other.used_unix_s)
    return [*others, case][-MAX_CASES:]


def input_distance(stored: RegionMemory, unit: str, reference: tuple[float, float]) -> float:
    """At most 1 if a region with this reference seems to run on the input that `stored` was learned on."""
    if stored.unit not in ("", unit):
        return float("inf")
    pairs = zip(reference, stored.reference, (SAME_INPUT_LOG_TIME, SAME_INPUT_LOG_WATTS), strict=True)
    return max((abs(new - old) / limit for new, old, limit in pairs if new and old), default=0.0)


def name_among(cases: list[Case], new: Case) -> str:
    """The case that a run belongs to.

    Jobs that overlap cannot see each other's cases when they choose a name. Two inputs may therefore arrive
    under one name, and one input under two.
    """
    if new.is_named or not new.memories:
        return new.name
    if new.commands and (same := case_of_command(cases, new.commands[0])):
        return same.name
    alike = {
        case.name: distance
        for case in cases
        if (case.name == new.name or not case.is_named) and (distance := _case_distance(case, new)) <= 1
    }
    if alike:
        return new.name if new.name in alike else min(alike, key=alike.__getitem__)
    if not any(case.name == new.name and case.memories for case in cases):
        return new.name
    return unused_name(cases)


def case_of_command(cases: list[Case], command: str) -> Case | None:
    """The command line is better evidence than pace and power, which also depend on the node's load."""
    fitting = [case for case in cases if command in case.commands and not case.is_named]
    return max(fitting, key=lambda case: case.used_unix_s, default=None)


def unused_name(cases: list[Case]) -> str:
    taken = {case.name for case in cases}
    return next(name for number in count(1) if (name := f"input {number}") not in taken)


def _case_distance(stored: Case, new: Case) -> float:
    """Judged by the region that the new run spent longest in, of those that both know."""
    known = {memory.path for memory in stored.memories}
    shared = [memory for memory in new.memories if memory.path in known]
    if not shared:
        return float("inf")
    path = max(shared, key=lambda memory: memory.seconds).path
    return min(
        input_distance(old, memory.unit, memory.reference)
        for old in stored.memories
        if old.path == path
        for memory in shared
        if memory.path == path
    )


def _merged_memories(stored: list[RegionMemory], news: list[RegionMemory]) -> list[RegionMemory]:
    """The most recently used come first."""
    unmet, recent = list(stored), []
    for new in news:
        gaps = {
            place: abs(old.reference[1] - new.reference[1])
            for place, old in enumerate(unmet)
            if old.path == new.path and old.unit == new.unit
        }
        nearest = min(gaps, key=gaps.__getitem__, default=None)
        if nearest is None or gaps[nearest] > SAME_PHASE_LOG_WATTS:
            recent.append(new)
        else:
            old = unmet.pop(nearest)
            recent.append(new if new.supersedes else _added(old, new))
    kept, phases = [], Counter[CallPath]()
    for memory in recent + unmet:
        phases[memory.path] += 1
        if phases[memory.path] <= MAX_PHASES:
            kept.append(memory)
    return kept[:MAX_MAPS]


def _added(old: RegionMemory, new: RegionMemory) -> RegionMemory:
    settings = list(dict.fromkeys(old.settings + new.settings))
    time, power = _EvidenceSum(settings), _EvidenceSum(settings)
    for memory, weight in (old, AGEING), (new, 1.0):
        time.add(memory.settings, memory.time, weight)
        power.add(memory.settings, memory.power, weight)
    while len(time.settings) > MAX_SETTINGS:
        weakest = min((setting for setting in time.settings if setting != new.chosen), key=time.precision_of)
        time.marginalise(weakest)
        power.marginalise(weakest)
    return replace(
        new,
        settings=time.settings,
        time=time.stored(),
        power=power.stored(),
        seconds=AGEING * old.seconds + new.seconds,
        supersedes=old.supersedes,  # It goes on superseding what the site has published.
    )


class _EvidenceSum:
    def __init__(self, settings: list[Setting]) -> None:
        self.settings = list(settings)
        self._precision = [[0.0] * len(settings) for _ in settings]
        self._pull = [0.0] * len(settings)

    def add(self, settings: list[Setting], evidence: StoredEvidence, weight: float) -> None:
        place_of = {setting: place for place, setting in enumerate(self.settings)}
        places, values = [place_of[setting] for setting in settings], iter(evidence.precision)
        for place, pull in zip(places, evidence.pull, strict=True):
            self._pull[place] += weight * pull
            row = self._precision[place]
            for column in places:
                row[column] += weight * next(values)

    def precision_of(self, setting: Setting) -> float:
        place = self.settings.index(setting)
        return self._precision[place][place]

    def marginalise(self, setting: Setting) -> None:
        """Take the Schur complement. Merely deleting the row would assert that the setting has no effect."""
        place = self.settings.index(setting)
        del self.settings[place]
        pivot_row, pivot_pull = self._precision.pop(place), self._pull.pop(place)
        pivot = pivot_row.pop(place)
        for index, row in enumerate(self._precision):
            coupling = row.pop(place)
            if pivot > 0:
                share = coupling / pivot
                row[:] = [value - share * other for value, other in zip(row, pivot_row, strict=True)]
                self._pull[index] -= share * pivot_pull

    def stored(self) -> StoredEvidence:
        """Six decimals keep the file small: an effect known to 1% has a precision of 10,000."""
        precision = [round(value, 6) for row in self._precision for value in row]
        return StoredEvidence(precision, [round(value, 6) for value in self._pull])
