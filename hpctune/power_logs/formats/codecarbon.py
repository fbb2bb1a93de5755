"""CodeCarbon's emissions.csv, which names no unit: energies are running totals in kWh."""

from hpctune.model.errors import HpctuneError
from hpctune.power_logs.formats.parsed_log import ParsedLog
from hpctune.power_logs.options import LogOptions
from hpctune.power_logs.quantities import Quantity, quantity_of
from hpctune.power_logs.source import Source
from hpctune.power_logs.table import Table


def read(source: Source) -> ParsedLog | None:
    table = Table(source.first, source.name)
    if not (
        (total := table.find("energy_consumed")) and table.find("emissions", "project_name", "cpu_energy")
    ):
        return None
    if (run := table.find("run_id")) and 1 < table.strings(run).nunique() == len(table):
        raise HpctuneError(
            f"{source.name} has one row for each run, and so no power over time: "
            "have CodeCarbon's tracker flush() during the run."
        )
    units = {Quantity.POWER: "W", Quantity.ENERGY: "kWh"}
    names = {
        name: f"{name} [{units[quantity_of(name)]}]" for name in table.names if quantity_of(name) in units
    }
    return ParsedLog(
        (frame.rename(columns=names) for frame in source.frames()), LogOptions(energy_column=total)
    )
