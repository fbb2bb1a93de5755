"""The `[site]` table of the site's configuration file, and its tables for partitions."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from hpctune import config
from hpctune.model.errors import HpctuneError

Megahertz = Annotated[int, msgspec.Meta(ge=0, le=20_000)]
AbsolutePath = Annotated[str, msgspec.Meta(pattern="^(/|$)")]
Port = Annotated[int, msgspec.Meta(ge=1024, le=65535)]
# These describe the node's records, which are also kept between jobs.
FOR_ALL_PARTITIONS = ("ledger", "ledger_open", "metrics_file")


class Site(msgspec.Struct, frozen=True):
    """A site's policy. The comments in slurm/config.toml explain each key."""

    min_core_mhz: Megahertz = 0
    min_uncore_mhz: Megahertz = 0
    min_gpu_mhz: Megahertz = 0
    max_slowdown: Annotated[float, msgspec.Meta(ge=0)] | None = None
    power_cap: Annotated[float, msgspec.Meta(gt=0)] | None = None
    constraint: str = ""
    lend_clocks: bool = True
    lend_energy: bool = False
    lend_msr_safe: bool = False
    allow_perf_events: bool = False
    drain_on_failed_restore: bool = False
    node_cpus: Annotated[int, msgspec.Meta(ge=0)] = 0
    exclusive_partitions: tuple[str, ...] = ()
    peer_interface: str = ""
    peer_ports: tuple[Port, Port] | None = None
    set_gpu_clocks: bool = False
    gpus_on_shared_nodes: bool = False
    host_watts: Annotated[float, msgspec.Meta(gt=0, le=100_000)] | None = None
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

    def power_cap_for(self, asked_w: float | None) -> float | None:
        """The lower of the site's cap and the user's. A partition lifts the site's with `inf`."""
        watts = min(self.power_cap or math.inf, asked_w or math.inf)
        return watts if watts < math.inf else None


def read_site(path: Path | None = None, partition: str | None = None) -> Site:
    """The policy for a partition, by default for that of the job which this process belongs to."""
    path = path or config.site_file()
    partition = config.partition_of(os.environ) if partition is None else partition
    table = config.read_table(path, "site")
    site = _converted(table.values, f"[site] in {path}")
    if own := table.partitions.get(partition):
        where = f"[site.partition.{partition}] in {path}"
        for key in FOR_ALL_PARTITIONS:
            if key in own:
                raise HpctuneError(f"{where} has {key}, which holds for all partitions: move it to [site].")
        return _converted(table.values | own, where)
    return site


def read_all_sites() -> dict[str, Site]:
    """The policy of each partition that has a table, and under "" that of all others."""
    names = ("", *config.read_table(config.site_file(), "site").partitions)
    return {name: read_site(partition=name) for name in names}


def _converted(values: dict[str, Any], where: str) -> Site:
    config.check_keys(values, Site.__struct_fields__, where)
    try:
        return msgspec.convert(values, Site, strict=False)
    except msgspec.ValidationError as error:
        raise HpctuneError(f"{where} is wrong ({error}): correct it.") from error
