"""Prints the report of one run, and writes the files that were asked for."""

import sys
from pathlib import Path
from typing import NamedTuple

from hpctune.analysis.job import JobSummary
from hpctune.model.errors import HpctuneError
from hpctune.model.text import plain
from hpctune.store.atomic import cannot_write, write_whole
from hpctune.store.run_folder.reader import Run
from hpctune.views.console import make_console, print_json
from hpctune.views.report import as_json
from hpctune.views.report.speedscope import speedscope_file
from hpctune.views.tariff import Tariff


class Outputs(NamedTuple):
    json: bool = False
    html: Path | None = None
    speedscope: Path | None = None


def report_one(run: Run, tariff: Tariff, outputs: Outputs) -> None:
    job = JobSummary(run.records())
    files = {outputs.speedscope: speedscope_file(job)} if outputs.speedscope else {}
    history = None
    if outputs.html or not outputs.json:
        from hpctune.views.report.power_history import power_history  # --json alone needs no Parquet reader

        history = power_history(run, job)
    if outputs.html:
        from hpctune.views.report.web.page import web_page

        files[outputs.html] = web_page(run, job, history, tariff).encode()
    for path, contents in files.items():
        _write(path, contents)
    if outputs.json:
        print_json(as_json.whole(run, job, tariff))
    else:
        from hpctune.views.report.terminal import draw_report

        draw_report(make_console(), run, job, history, tariff)
    for path in files:
        print(f"hpctune: wrote {plain(path)}", file=sys.stderr)


def _write(path: Path, contents: bytes) -> None:
    # `report --html run.json` or a slip of the shell must not cost a file of another kind.
    try:
        if path.is_file():
            with path.open("rb") as file:
                if file.read(12).lower() not in (b"", contents[:12].lower()):
                    raise HpctuneError(f"{path} holds something else: remove it, or give another name.")
    except OSError as error:
        raise HpctuneError(cannot_write(path, error)) from error
    write_whole(path, contents)
