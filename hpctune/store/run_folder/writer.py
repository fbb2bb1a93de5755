"""One agent's share of a run folder. Every file is whole at every moment."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from hpctune.model.events import PowerRow, TimelineRow
from hpctune.model.settings import FIRST_AXES, CallPath
from hpctune.store import codec
from hpctune.store.atomic import replacing
from hpctune.store.records import NodeRecord
from hpctune.store.run_folder import layout
from hpctune.store.run_folder.parts import Parts, Rows, column, text_column
from hpctune.store.run_folder.thinning import Thinner

_POWER_ROW = {"time_s": "f8", "interval_s": "f4", "domain": "i4", "watts": "f4"}
_TIMELINE_ROW = {"time_s": "f8", "rank": "i4", "region": "i4", "followed": "?"}


class RunWriter:
    """Stores a node's record, power and timeline. It touches the disk only in `flush`."""

    def __init__(self, folder: Path | str, record: NodeRecord) -> None:
        self._folder = self._home = Path(folder)
        self._record = record
        self._writer_id = layout.WriterId.new(record)
        self._prepared = False
        self._domain_codes: dict[str, int] = {}
        self._domain_energy_j: dict[str, float] = {}
        self._region_codes: dict[CallPath, int] = {}
        self._thinner = Thinner()
        self._power = Parts(_POWER_ROW, self._power_columns)
        # An untuned node knows no axes, but readers want the same columns in all files of a folder.
        self._axes = list(dict.fromkeys([*FIRST_AXES, *(key.removesuffix("_mhz") for key in record.grid)]))
        self._timeline = Parts(
            _TIMELINE_ROW | {f"{axis}_mhz": "i4" for axis in self._axes}, self._timeline_columns
        )

    def flush(
        self, record: NodeRecord, power_rows: Sequence[PowerRow], timeline_rows: Sequence[TimelineRow]
    ) -> None:
        """Store the record and the new rows, whose times count from `record.started_unix_s`.

        After an OSError the rows are kept, up to a bound, and a later flush stores them.
        """
        self._record = record
        self._add_power(power_rows)
        self._add_timeline(timeline_rows)
        try:
            self._prepare()
            self._replace(layout.NODES, ".json", self._encoded_record())
            self._store(self._power, layout.POWER)
            self._store(self._timeline, layout.TIMELINE)
            if record.finished:
                self._clear_other_runs(leftovers=True)
        except OSError:
            self._prepared = False  # the folder itself may be what went missing
            raise

    def _add_power(self, rows: Sequence[PowerRow]) -> None:
        for _, interval_s, domain, watts in rows:
            if watts is not None and math.isfinite(watts):
                self._domain_energy_j[domain] = self._domain_energy_j.get(domain, 0.0) + watts * interval_s
        codes = self._domain_codes
        self._power.add(
            [
                (time_s, interval_s, codes.setdefault(domain, len(codes)), np.nan if watts is None else watts)
                for time_s, interval_s, domain, watts in rows
            ]
        )

    def _add_timeline(self, rows: Sequence[TimelineRow]) -> None:
        kept, ended = self._thinner.thin(rows)
        codes = self._region_codes
        coded = [(time_s, rank, -1, False, *[0] * len(self._axes)) for rank, time_s in ended.items()]
        for time_s, rank, region, setting in kept:
            code = -1 if region is None else codes.setdefault(region, len(codes))
            coded.append((time_s, rank, code, True, *(setting.get(axis, 0) for axis in self._axes)))
        self._timeline.add(coded)

    def _shared_columns(self, rows: Rows) -> dict[str, Any]:
        time_us = np.rint(rows["time_s"] * 1e6).astype(np.int64) + round(self._record.started_unix_s * 1e6)
        return {
            "time": column(time_us, kind=pa.timestamp("us", "UTC")),
            "node": text_column(np.zeros(len(time_us), np.int32), [self._record.node]),
        }

    def _power_columns(self, rows: Rows) -> dict[str, Any]:
        totalled = {domain.name for domain in self._record.domains if domain.in_total}
        in_total = np.array([name in totalled for name in self._domain_codes], bool)
        return self._shared_columns(rows) | {
            "domain": text_column(rows["domain"], self._domain_codes),
            "watts": column(rows["watts"], np.isfinite(rows["watts"])),
            "interval_s": column(rows["interval_s"]),
            "in_total": column(in_total[rows["domain"]]),
            "simulated": column(np.full(len(rows["watts"]), self._record.simulated)),
        }

    def _timeline_columns(self, rows: Rows) -> dict[str, Any]:
        return self._shared_columns(rows) | {
            "rank": column(rows["rank"]),
            "region": text_column(rows["region"], map(layout.join_path, self._region_codes)),
            **{name: column(mhz, mhz > 0) for name, mhz in rows.items() if name.endswith("_mhz")},
            "followed": column(rows["followed"]),
        }

    def _encoded_record(self) -> bytes:
        record = msgspec.structs.replace(
            self._record,
            domain_energy_j=self._domain_energy_j,
            ranks_thinned=len(self._thinner.dropped),
            rows_lost=self._record.rows_lost + self._power.lost_rows + self._timeline.lost_rows,
        )
        return codec.encode(record)

    def _prepare(self) -> None:
        """Make the folders; and follow this run's files, if a later run has moved them aside."""
        aside = self._folder / layout.EARLIER / self._writer_id.run_id
        if self._home != aside and aside.is_dir():
            layout.move_aside(self._folder, self._writer_id.run_id, self._writer_id.token)
            self._home = aside
        if not self._prepared:
            self._clear_other_runs(leftovers=False)
            (self._folder / layout.TEMPORARY).mkdir(parents=True, exist_ok=True)
            for subfolder in layout.SUBFOLDERS:
                (self._home / subfolder).mkdir(exist_ok=True)
            self._prepared = True

    def _clear_other_runs(self, leftovers: bool) -> None:
        if self._home != self._folder:
            return
        for run_id in layout.runs_in(self._folder) - {self._writer_id.run_id}:
            # The node that makes the directory moves the files, which spares the file system a thousand
            # nodes all trying. What a killed mover left behind goes at the end of the run.
            with contextlib.suppress(FileExistsError):
                (self._folder / layout.EARLIER / run_id).mkdir(parents=True, exist_ok=leftovers)
                layout.move_aside(self._folder, run_id)

    def _store(self, parts: Parts, subfolder: str) -> None:
        parts.store(lambda number, data: self._replace(subfolder, f"+{number:05}.parquet", data))

    def _replace(self, subfolder: str, suffix: str, data: Any) -> None:
        path = self._home / subfolder / (self._writer_id.stem + suffix)
        with (
            replacing(path, self._folder / layout.TEMPORARY / self._writer_id.stem) as draft,
            open(draft, "wb") as file,
        ):
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # Otherwise a crash of the node could leave an empty file.
