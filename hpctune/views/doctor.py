"""The doctor's findings, for a terminal."""

import textwrap

from rich.text import Text

from hpctune.doctor import Diagnosis
from hpctune.model.text import plain
from hpctune.views.console import make_console

STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}
INDENT = len("leftovers  problem  ")


def print_diagnosis(diagnosis: Diagnosis) -> None:
    console = make_console()

    def add(line: Text, text: str) -> None:
        # A path is never broken, so that it can be copied.
        pieces = textwrap.wrap(
            plain(text), max(console.width - INDENT, 20), break_long_words=False, break_on_hyphens=False
        )
        console.print(line.append(("\n" + " " * INDENT).join(pieces)), soft_wrap=True)

    console.print(Text(plain(f"{diagnosis.node}: {diagnosis.cpu_model}, Linux {diagnosis.kernel}"), "bold"))
    if diagnosis.simulated:
        console.print("Simulated: HPCTUNE_SYSFS_ROOT stands in for the kernel's files.")
    console.print()
    for check in diagnosis.checks:
        add(Text.assemble(f"{check.area:<11}", (f"{check.status:<9}", STYLES[check.status])), check.summary)
        if check.fix:
            add(Text.assemble(" " * 11, (f"{'fix':<9}", "cyan")), check.fix)
    console.print()
    console.print(plain(_verdict(diagnosis)))


def _verdict(diagnosis: Diagnosis) -> str:
    problems = {check.area for check in diagnosis.checks if check.status == "problem"}
    if diagnosis.sweep:
        return f"The table is written. Next: hpctune simulate {diagnosis.sweep}"
    if not problems:
        return "This node can be tuned." + (
            " `hpctune doctor --probe` proves it." if not diagnosis.probe else ""
        )
    if problems & {"meters", "core"}:
        return "Jobs run here, but untuned. `hpctune demo` shows tuning on a simulated node."
    return "Jobs run here, but fix the problems above before you tune them."
