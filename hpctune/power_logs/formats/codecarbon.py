"""CodeCarbon's emissions.csv, which names no unit: energies are running totals in kWh."""

from hpctune.model.errors import HpctuneError
from hpctune.power_logs import columns
from hpctune.power_logs.formats.reading import ParsedLog
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.source import Source
from hpctune.power_logs.table import Table


def read(source: Source) -> ParsedLog | None:
    table = Table(source.frame, source.name)
    if not (
        (total := table.find("energy_consumed")) and table.find("emissions", "project_name", "cpu_energy")
    ):
        return None
    if (run := table.find("run_id")) and 1 < table.strings(run).nunique() == len(table):
        raise HpctuneError(
            f"{source.name} has one row for each run, and so no power over time: "
            "have CodeCarbon's tracker flush() during the run."
        )
    units = {name: "W" for name in table.names if columns.is_power(name)}
    units |= {name: "kWh" for name in table.names if columns.is_energy(name)}
    frame = source.frame.rename(columns={name: f"{name} [{unit}]" for name, unit in units.items()})
    return ParsedLog(frame, LogOptions(energy_column=total))
