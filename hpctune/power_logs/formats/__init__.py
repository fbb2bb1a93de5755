"""Native log formats. Each file has `read(source)`, which gives None for a file of another format."""

from collections.abc import Callable

from hpctune.power_logs.formats import (
    codecarbon,
    ear,
    influxdb,
    intel_pcm,
    kwollect,
    likwid,
    perf_stat,
    prometheus,
    run_power,
    turbostat,
    watts_up,
)
from hpctune.power_logs.formats.parsed_log import ParsedLog
from hpctune.power_logs.source import Source

# Those that are no table come first: the others ask for `source.first`, which may refuse the file.
FORMATS: dict[str, Callable[[Source], ParsedLog | None]] = {
    "Prometheus": prometheus.read,
    "InfluxDB": influxdb.read,
    "Watts Up": watts_up.read,
    "perf stat": perf_stat.read,
    "turbostat": turbostat.read,
    "LIKWID": likwid.read,
    "InfluxQL": influxdb.read_table,
    "Intel PCM": intel_pcm.read,
    "EAR": ear.read,
    "CodeCarbon": codecarbon.read,
    "Kwollect": kwollect.read,
    "hpctune": run_power.read,
}
