"""Uncore frequency through Intel's `intel_uncore_frequency` drivers."""

from hpctune.hardware import files, topology
from hpctune.hardware.knobs.knob import Knob, even_steps_khz
from hpctune.hardware.roots import Roots


def find(roots: Roots) -> list[Knob]:
    base = roots.cpu / "intel_uncore_frequency"
    # With TPMI a write to the package would flatten its clusters' limits, and bound later writes to them.
    clusters = sorted(base.glob("uncore[0-9]*"))
    knobs, cpus = [], topology.cpus_by_package(roots)
    for folder in clusters or sorted(base.glob("package_[0-9]*_die_*")):
        try:
            own_min_khz, own_max_khz = (
                files.read_number(folder / f"{end}_freq_khz") for end in ("min", "max")
            )
        except (OSError, ValueError):
            continue  # All the CPUs of this die are offline.
        lowest_khz = files.optional_number(folder / "initial_min_freq_khz") or own_min_khz
        package = files.optional_number(folder / "package_id") if clusters else int(folder.name.split("_")[1])
        knobs.append(
            Knob(
                name=folder.name,
                driver="intel_uncore_frequency_tpmi" if clusters else "intel_uncore_frequency",
                max_path=folder / "max_freq_khz",
                min_path=folder / "min_freq_khz",
                own_max_khz=own_max_khz,
                own_min_khz=own_min_khz,
                steps_khz=even_steps_khz(min(lowest_khz, own_min_khz), own_max_khz),
                cpus=frozenset() if package is None else cpus.get(package, frozenset()),
                speed_path=folder / "current_freq_khz",
                hidden_paths=(folder / "current_freq_khz", folder / "package_id"),
                may_refuse_min=bool(clusters),
            )
        )
    return knobs
