"""Tells a site's own core limit from a passing cap, which must never be written back.

`scaling_max_freq` reads as the lowest of all limits: the request written there, firmware's, heat's, and those
of `intel_pstate`. Only a higher write tells which one shows, and that loses a request which a cap was hiding.
So of the cores that read alike only one is tried, and the others keep their requests. Refusing all such
cores instead would leave every node untuned whose site has set a limit of its own.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from hpctune.hardware import files
from hpctune.hardware.knobs.cpufreq import MAX_FILE, THROTTLED, CoreKnob, wait_for_limit, write_limit
from hpctune.hardware.knobs.knob import Knob
from hpctune.hardware.roots import Roots
from hpctune.store.journal import Saved, TrialCore

APPLY_LIMIT_S = 2.0


def _doubtful(knobs: Iterable[Knob], known: Mapping[str, int]) -> list[list[CoreKnob]]:
    """Groups of cores that read alike, and neither as their highest frequency nor as a known request."""
    groups = defaultdict[tuple[int, int], list[CoreKnob]](list)
    for knob in knobs:
        if isinstance(knob, CoreKnob) and knob.usable:
            reading = knob.own_max_khz
            if reading < knob.highest_khz and reading != known.get(str(knob.max_path)):
                groups[reading, knob.highest_khz].append(knob)
    return list(groups.values())


def find_requests(
    roots: Roots, knobs: Iterable[Knob], known: Mapping[str, int], *, trusted: bool = False
) -> list[TrialCore]:
    """Corrects the knobs, or makes them unusable. Returns the tried cores whose request is only a guess.

    `known` has the requests as last seen. Unless they are `trusted`, the site may have changed them since.
    """
    trial_cores = []
    # The site's switches last, and cores that they cap must be tuned all the same.
    has_switch = (files.optional_number(roots.cpu / "intel_pstate/max_perf_pct") or 100) < 100
    for group in _doubtful(knobs, known):
        trial_core, *peers = group
        can_tell = trial_core.steps_khz[0] < trial_core.own_max_khz
        if can_tell and _shows_a_request(trial_core):
            continue
        for knob in group:
            knob.request_khz = max(known.get(str(knob.max_path), knob.highest_khz), knob.own_max_khz)
            if not (can_tell and (trusted or has_switch or knob.turbo_is_off)):
                knob.usable, knob.caveat = False, THROTTLED
        if can_tell:
            trial_core.move(trial_core.own_max_khz)
            alike = [peer.max_path for peer in peers if peer.request_khz == trial_core.request_khz]
            if not trial_core.usable and (alike := alike or _offline_limits(roots)):
                trial_cores.append(TrialCore(str(trial_core.max_path), list(map(str, alike))))
    return trial_cores


def _offline_limits(roots: Roots) -> list[Path]:
    paths = roots.cpu.glob(f"cpufreq/policy*/{MAX_FILE}")
    return [path for path in paths if files.optional_number(path) is None]


def _shows_a_request(knob: CoreKnob) -> bool:
    """It goes down first, so that the answer to the higher write is a change, however late it comes."""
    reading, path = knob.own_max_khz, knob.max_path
    higher = min((khz for khz in knob.steps_khz if khz > reading), default=knob.highest_khz)
    knob.move(max(khz for khz in knob.steps_khz if khz < reading))
    shown = wait_for_limit(path, lambda khz: khz < reading, APPLY_LIMIT_S)
    knob.write(path, higher)
    if (wait_for_limit(path, lambda khz: khz != shown, APPLY_LIMIT_S) or 0) <= reading:
        return False
    knob.move(reading)
    wait_for_limit(path, lambda khz: khz == reading, APPLY_LIMIT_S)
    return True


def correct_trial_cores(trial_cores: Iterable[TrialCore]) -> None:
    """Gives each the limit that all its peers show. They differ only once the cap has lifted."""
    for trial_core in trial_cores:
        own = files.optional_number(Path(trial_core.path))
        shown = {files.optional_number(Path(path)) for path in trial_core.peers} - {None}
        if own and len(shown) == 1 and (request := shown.pop()) and request != own:
            with suppress(OSError):
                write_limit(Saved(trial_core.path, request))
                wait_for_limit(Path(trial_core.path), request.__eq__, APPLY_LIMIT_S)
