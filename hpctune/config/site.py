"""The `[site]` table of the site's configuration file."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from hpctune import config
from hpctune.model.errors import HpctuneError

Megahertz = Annotated[int, msgspec.Meta(ge=0, le=20_000)]
AbsolutePath = Annotated[str, msgspec.Meta(pattern="^(/|$)")]
Port = Annotated[int, msgspec.Meta(ge=1024, le=65535)]


class Site(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """slurm/config.toml explains each."""

    min_core_mhz: Megahertz = 0
    min_uncore_mhz: Megahertz = 0
    min_gpu_mhz: Megahertz = 0
    max_slowdown: Annotated[float, msgspec.Meta(ge=0)] | None = None
    power_cap: Annotated[float, msgspec.Meta(gt=0)] | None = None
    constraint: str = ""
    lend_energy: bool = False
    lend_msr_safe: bool = False
    allow_perf_events: bool = False
    drain_on_failed_restore: bool = False
    node_cpus: Annotated[int, msgspec.Meta(ge=0)] = 0
    exclusive_partitions: tuple[str, ...] = ()
    peer_interface: str = ""
    peer_ports: tuple[Port, Port] | None = None
    set_gpu_clocks: bool = False
    gpu_locked_mhz: tuple[Megahertz, Megahertz] | None = None
    set_boost_limit: bool = False
    fabric_mhz: Annotated[tuple[Megahertz, ...], msgspec.Meta(max_length=4)] = ()
    fabric_own: Literal["auto"] | Annotated[int, msgspec.Meta(ge=0, le=3)] | None = None
    ledger: AbsolutePath = ""
    ledger_open: bool = False
    metrics_file: AbsolutePath = ""
    learned_dir: AbsolutePath = ""

    def __post_init__(self) -> None:
        if list(self.fabric_mhz) != sorted(set(self.fabric_mhz), reverse=True):
            raise ValueError("fabric_mhz must fall from one P-state to the next")
        if self.fabric_own is not None and len(self.fabric_mhz) < 2:
            raise ValueError("fabric_own needs fabric_mhz")
        if self.gpu_locked_mhz and self.gpu_locked_mhz[0] > self.gpu_locked_mhz[1]:
            raise ValueError("gpu_locked_mhz must give the lower clock first")

    def floor_mhz(self, axis: str) -> int:
        return int(getattr(self, f"min_{axis}_mhz", 0))


def read_site(path: Path | None = None) -> Site:
    path = path or config.site_file()
    tables = {config.option_name(key): value for key, value in config.read_file(path).items()}
    table = tables.get("site", {})
    if isinstance(table, dict):
        table = {config.option_name(key): value for key, value in table.items()}
    try:
        return msgspec.convert(table, Site, strict=False)
    except msgspec.ValidationError as error:
        raise HpctuneError(f"the [site] table of {path} is wrong ({error}): correct it.") from error
