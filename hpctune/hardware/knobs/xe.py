"""An Intel GPU's clock under the `xe` driver: a pair of files for each tile, in MHz."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hpctune.hardware import files
from hpctune.hardware.knobs.knob import Knob, even_steps_khz
from hpctune.hardware.roots import Roots
from hpctune.store.journal import Saved

FOLDERS = "bus/pci/drivers/xe/*:*/tile*/gt*/freq0"


@dataclass(kw_only=True, eq=False)
class MegahertzKnob(Knob):
    def saved(self) -> list[Saved]:
        return [Saved(saved.path, saved.value // 1000) for saved in super().saved()]

    def write(self, path: Path, value: int, register: int | None = None) -> None:
        super().write(path, value // 1000)

    def read_cap_khz(self) -> int | None:
        return (mhz := super().read_cap_khz()) and 1000 * mhz

    def read_speed_khz(self) -> int | None:
        return (mhz := super().read_speed_khz()) and 1000 * mhz


def find(roots: Roots) -> list[Knob]:
    knobs: list[Knob] = []
    for folder in sorted(roots.sysfs.glob(FOLDERS)):
        with suppress(OSError, ValueError):
            own_min_khz, own_max_khz = (
                1000 * files.read_number(folder / f"{end}_freq") for end in ("min", "max")
            )
            knobs.append(
                MegahertzKnob(
                    name=f"{folder.parents[2].name} {folder.parent.name}",
                    driver="xe",
                    max_path=folder.resolve() / "max_freq",
                    min_path=folder.resolve() / "min_freq",
                    own_max_khz=own_max_khz,
                    own_min_khz=own_min_khz,
                    steps_khz=even_steps_khz(own_max_khz // 2, own_max_khz),
                    speed_path=folder / "act_freq",
                )
            )
    return knobs
