"""The views of `hpctune learned`."""

import shlex
import time
from pathlib import Path
from typing import Any

from rich.console import Console

from hpctune.model.errors import HpctuneError
from hpctune.model.text import plain
from hpctune.store.learned import folder, read_file
from hpctune.store.learned.records import Case, LearnedFile, TuningModel, case_for
from hpctune.views import drawing, units
from hpctune.views.console import make_console, print_json


def show_learned(files: list[Path], case_name: str | None, as_json: bool) -> None:
    records, problems = {}, []
    for path in files:
        try:
            record = read_file(path)
        except HpctuneError as error:
            problems.append(str(error))
            continue
        cases = [case for case in record.cases if case_name in (None, case.name)]
        record.cases = sorted(cases, key=lambda case: -case.used_unix_s)
        if cases:
            records[path.stem] = record
    if case_name and not records:
        raise HpctuneError(f"there is no case {case_name!r}: `hpctune learned` lists the cases.")
    newest_first = sorted(records.items(), key=lambda item: -item[1].saved_unix_s)
    if as_json:
        print_json({"programs": [_described(*item) for item in newest_first], "problems": problems})
        return
    console = make_console()
    if not files:
        console.print(f"Nothing is learned yet. `hpctune run` keeps it in {plain(folder())}.", soft_wrap=True)
    for key, record in newest_first:
        console.print(f"{plain(record.program)} on {plain(record.cpu_model)} (id {key})", style="bold")
        for case in record.cases:
            _show_case(console, case, record.is_simulated)
        console.print()
    for problem in problems:
        console.print(plain(problem), soft_wrap=True)


def _show_case(console: Console, case: Case, simulated: bool) -> None:
    last = time.strftime("%Y-%m-%d %H:%M", time.localtime(case.used_unix_s))
    console.print(f'  Case "{plain(case.name)}": {units.counted(case.runs, "run")}, the last on {last}')
    if case.saved_j:
        total = f"{'saved' if case.saved_j > 0 else 'wasted'} {units.joules(abs(case.saved_j))} so far"
        console.print("    " + units.marked(total, simulated))
    for region, setting in case.chosen_settings().items():
        clocks = units.clocks(setting)
        name = drawing.shortened(plain(" > ".join(region[-2:])), max(20, console.width - len(clocks) - 6))
        console.print(f"    {name}: {clocks}")


def _described(key: str, record: LearnedFile) -> dict[str, Any]:
    def regions(case: Case) -> list[dict[str, Any]]:
        return [{"path": path, **setting.fields()} for path, setting in case.chosen_settings().items()]

    return {
        "id": key,
        "program": record.program,
        "build_id": record.build_id,
        "cpu_model": record.cpu_model,
        "simulated": record.is_simulated,
        "saved_unix_s": record.saved_unix_s,
        "regions": regions(case_for(record.cases, None, Case.chosen_settings)),
        "cases": [
            {
                "name": case.name,
                "runs": case.runs,
                "saved_j": case.saved_j,
                "used_unix_s": case.used_unix_s,
                "regions": regions(case),
            }
            for case in record.cases
        ],
    }


def show_forgotten(files: list[Path], case_name: str | None, as_json: bool) -> None:
    if as_json:
        print_json({"forgotten": [path.stem for path in files], "case": case_name})
    else:
        what = f'case "{plain(case_name)}" of' if case_name else "what was learned about"
        make_console().print(f"Forgot {what} {units.counted(len(files), 'build')}.")


def show_exported(file: Path, model: TuningModel, case_name: str, as_json: bool) -> None:
    if as_json:
        print_json({"file": file, "case": case_name, "regions": model.regions})
    else:
        make_console().print(
            f"Wrote the settings of {units.counted(len(model.regions), 'region')}, "
            f'from case "{plain(case_name)}". To apply them:\n'
            f"  hpctune run --policy static --tuning-model {plain(shlex.quote(str(file)))} -- PROGRAM",
            soft_wrap=True,
        )
