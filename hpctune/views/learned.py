"""The views of `hpctune learned`."""

import shlex
import time
from pathlib import Path
from typing import Any

from rich.table import Table

from hpctune.model.errors import HpctuneError
from hpctune.model.text import plain
from hpctune.store.learned import folder, read_file
from hpctune.store.learned_records import LearnedFile, TuningModel
from hpctune.views.console import make_console, print_json
from hpctune.views.units import clocks, counted


def show_learned(files: list[Path], as_json: bool) -> None:
    records, problems = {}, []
    for path in files:
        try:
            records[path.stem] = read_file(path)
        except HpctuneError as error:
            problems.append(str(error))
    newest_first = sorted(records.items(), key=lambda item: -item[1].saved_unix_s)
    if as_json:
        print_json({"programs": [_described(*item) for item in newest_first], "problems": problems})
        return
    console = make_console()
    if not files:
        console.print(
            f"Nothing is learned yet. `hpctune run` keeps its maps in {plain(folder())}.", soft_wrap=True
        )
    for key, record in newest_first:
        console.print(f"{key}  {plain(record.program)}", style="bold")
        saved = time.strftime("%Y-%m-%d %H:%M", time.localtime(record.saved_unix_s))
        console.print(f"  {plain(record.cpu_model)}, saved {saved}")
        table = Table("  region", "core / uncore", box=None, pad_edge=False)
        table.columns[0].overflow, table.columns[1].no_wrap = "fold", True
        for region, setting in record.learned.chosen_settings().items():
            table.add_row("  " + plain(" > ".join(region[-2:])), clocks(setting))
        console.print(table, "")
    for problem in problems:
        console.print(plain(problem), soft_wrap=True)


def _described(key: str, record: LearnedFile) -> dict[str, Any]:
    return {
        "id": key,
        "program": record.program,
        "build_id": record.build_id,
        "cpu_model": record.cpu_model,
        "saved_unix_s": record.saved_unix_s,
        "regions": [
            {"path": path, **setting._asdict()} for path, setting in record.learned.chosen_settings().items()
        ],
    }


def show_forgotten(files: list[Path], as_json: bool) -> None:
    if as_json:
        print_json({"forgotten": [path.stem for path in files]})
    else:
        make_console().print(f"Forgot the maps of {counted(len(files), 'build')}.")


def show_exported(file: Path, model: TuningModel, as_json: bool) -> None:
    if as_json:
        print_json({"file": file, "regions": model.regions})
    else:
        make_console().print(
            f"Wrote the settings of {counted(len(model.regions), 'region')}. To apply them:\n"
            f"  hpctune run --policy static --tuning-model {plain(shlex.quote(str(file)))} -- PROGRAM",
            soft_wrap=True,
        )
