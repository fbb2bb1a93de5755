"""Tells a site's own core limit from a passing cap, which must never be written back.

`scaling_max_freq` reads as the lowest of all limits: the request written there, firmware's, heat's, and those
of `intel_pstate`. Only a higher write tells which one shows, and that loses a request which a cap was hiding.
So of the cores that read alike only one, the scout, is tried. The others keep their requests.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from hpctune.hardware import files
from hpctune.hardware.knobs.cpufreq import MAX_FILE, THROTTLED, CoreKnob, wait_for_limit, write_limit
from hpctune.hardware.knobs.knob import Knob
from hpctune.hardware.roots import Roots
from hpctune.store.journal import Saved, Scout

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
) -> list[Scout]:
    """Corrects the knobs, or makes them unusable. Returns the scouts whose request is only a guess.

    `known` has the requests as last seen. Unless they are `trusted`, the site may have changed them since.
    """
    scouts = []
    # The site's switches last, and cores that they cap must be tuned all the same.
    has_switch = (files.optional_number(roots.cpu / "intel_pstate/max_perf_pct") or 100) < 100
    for group in _doubtful(knobs, known):
        scout, *peers = group
        can_tell = scout.steps_khz[0] < scout.own_max_khz
        if can_tell and _shows_a_request(scout):
            continue
        for knob in group:
            knob.request_khz = max(known.get(str(knob.max_path), knob.highest_khz), knob.own_max_khz)
            if not (can_tell and (trusted or has_switch or knob.turbo_is_off)):
                knob.usable, knob.caveat = False, THROTTLED
        if can_tell:
            scout.move(scout.own_max_khz)
            alike = [peer.max_path for peer in peers if peer.request_khz == scout.request_khz]
            if not scout.usable and (alike := alike or _offline_limits(roots)):
                scouts.append(Scout(str(scout.max_path), list(map(str, alike))))
    return scouts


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


def recall(scouts: Iterable[Scout]) -> None:
    """Gives each the limit that all its peers show. They differ only once the cap has lifted."""
    for scout in scouts:
        own = files.optional_number(Path(scout.path))
        shown = {files.optional_number(Path(path)) for path in scout.peers} - {None}
        if own and len(shown) == 1 and (request := shown.pop()) and request != own:
            with suppress(OSError):
                write_limit(Saved(scout.path, request))
                wait_for_limit(Path(scout.path), request.__eq__, APPLY_LIMIT_S)
