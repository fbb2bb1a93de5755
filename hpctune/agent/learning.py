"""Saves what a run has learned, now and then and at its end, for the next run of the program."""

import time
from concurrent.futures import Future

from msgspec.structs import replace

from hpctune.agent.driver import Driver
from hpctune.agent.recorder import in_background
from hpctune.model.account import job_saving
from hpctune.model.errors import HpctuneError
from hpctune.model.notices import Notice, Notify
from hpctune.protocol.messages import Program
from hpctune.store import learned
from hpctune.store.records import NodeRecord


class LearningSaver:
    def __init__(self, driver: Driver, cpu_model: str, notify: Notify, *, is_named: bool) -> None:
        """`is_named` says that the user has named the case."""
        self._driver, self._cpu_model, self._notify, self._is_named = driver, cpu_model, notify, is_named
        self._run_id = learned.new_run_id()
        self._saving: Future[None] | None = None

    def save(self, program: Program | None, final: NodeRecord | None) -> Future[None]:
        """A run counts, with the energy that it saved, once it has completed."""
        case = self._driver.export(time.monotonic())
        if case and case.memories and program and not self._is_named:
            case = replace(case, is_named=False, commands=[program.command])
        if case and final and final.account and final.ending == "completed":
            saving = job_saving([(final.account, final.power_offset_w)])
            saved_j = saving.saved_j[0] if saving and saving.saved_j else 0.0
            case = replace(case, runs=1, saved_j=saved_j * max(1, self._driver.core.job_report.following))
        earlier = self._saving

        def write() -> None:
            if earlier:  # An earlier save must not land after this one.
                earlier.exception()
            try:
                if program and case:
                    key = program.build_id, self._cpu_model
                    learned.save(*key, program.name, case, self._run_id, has_ended=final is not None)
            except HpctuneError as error:
                self._notify(Notice("storage", f"what was learned is not kept for the next run: {error}"))

        self._saving = in_background(write)
        return self._saving
