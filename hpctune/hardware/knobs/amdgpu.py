"""AMD Instinct's clock, through `pp_od_clk_voltage`. That file takes commands, and reads back a table."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hpctune.hardware import files
from hpctune.hardware.knobs.knob import Knob, even_steps_khz
from hpctune.hardware.roots import Roots
from hpctune.store.journal import Saved

RANGE_FILE, LEVEL_FILE = "pp_od_clk_voltage", "power_dpm_force_performance_level"
AMD = "0x1002"
# MI200, MI300 and MI350, as libdrm's amdgpu.ids lists them. On other cards the file also sets voltages.
INSTINCTS = (
    *("0x7408", "0x740c", "0x740f"),
    *("0x74a0", "0x74a1", "0x74a2", "0x74a5", "0x74a8", "0x74a9"),
    *("0x75a0", "0x75a3"),
)


def instincts(roots: Roots) -> list[Path]:
    folders = (path.parent for path in roots.sysfs.glob(f"bus/pci/devices/*/{RANGE_FILE}"))
    return [
        folder.resolve()
        for folder in sorted(folders)
        if files.optional_line(folder / "vendor") == AMD
        and files.optional_line(folder / "device") in INSTINCTS
    ]


def read_state(path: Path) -> Saved:
    """Raises OSError during a reset of the GPU, and ValueError after a hardware error."""
    section = re.search(r"(?i)(?:OD_SCLK|GFXCLK):((?:\s*\w: \d+mhz[ *]*)+)", files.read_text(path))
    # Older drivers also list the present clock: between the two ends, or as `S:` while the GPU sleeps.
    levels_mhz = re.findall(r"(?i)\d: (\d+)mhz", section[1]) if section else []
    if len(levels_mhz) < 2:
        raise ValueError("it shows no range")
    level = files.read_line(path.with_name(LEVEL_FILE))
    return Saved(str(path), int(levels_mhz[-1]), lowest=int(levels_mhz[0]), level=level)


def write_state(state: Saved) -> None:
    """Stages both ends each time: what someone left staged outlasts even `r`, and would be committed."""
    path = Path(state.path)
    if files.read_line(level := path.with_name(LEVEL_FILE)) != "manual":
        files.write_line(level, "manual")
    for command in (f"s 0 {state.lowest}", f"s 1 {state.value}", "c"):
        files.write_line(path, command)
    if state.level != "manual":
        files.write_line(level, state.level)


@dataclass(kw_only=True, eq=False)
class InstinctKnob(Knob):
    own: Saved

    def saved(self) -> list[Saved]:
        return [self.own]

    def granted_paths(self) -> list[Path]:
        return [self.max_path, self.min_path]

    def prepare(self) -> None:
        pass

    def move(self, cap_khz: int) -> None:
        self.before_write(self.max_path, cap_khz // 1000)
        limited = Saved(self.own.path, cap_khz // 1000, lowest=self.own.lowest, level="manual")
        write_state(self.own if cap_khz >= self.own_max_khz else limited)
        self.cap_khz = cap_khz

    def read_cap_khz(self) -> int | None:
        with suppress(OSError, ValueError):
            return 1000 * read_state(self.max_path).value
        return None

    def read_speed_khz(self) -> int | None:
        with suppress(OSError):
            if starred := re.search(
                r"(?i)(\d+)mhz \*", files.read_text(self.max_path.with_name("pp_dpm_sclk"))
            ):
                return 1000 * int(starred[1])
        return None


def find(roots: Roots) -> list[Knob]:
    knobs: list[Knob] = []
    for folder in instincts(roots):
        with suppress(OSError, ValueError):
            own = read_state(folder / RANGE_FILE)
            # The maximum must stay above the minimum, and below half the range a GPU only gets slower.
            steps_khz = even_steps_khz(1000 * max(own.value // 2, own.lowest + 1), 1000 * own.value)
            knob = InstinctKnob(
                name=folder.name,
                driver="amdgpu",
                max_path=folder / RANGE_FILE,
                min_path=folder / LEVEL_FILE,
                own_max_khz=1000 * own.value,
                own_min_khz=1000 * own.lowest,
                steps_khz=steps_khz,
                own=own,
            )
            if own.level not in ("auto", "manual"):
                knob.usable = False
                knob.caveat = (
                    f"some GPUs are at the level `{own.level}`, and are left alone: set it to `auto`."
                )
            elif files.optional_line(folder / "current_compute_partition") not in ("", "SPX"):
                knob.usable = False
                knob.caveat = "some GPUs are partitioned, and are left alone: their parts share one clock."
            knobs.append(knob)
    return knobs
