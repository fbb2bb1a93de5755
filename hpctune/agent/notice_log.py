"""Collects what a run has to tell its user."""

from hpctune.model.notices import Notice

MAX_NOTICES = 20


class NoticeLog:
    def __init__(self, node: str) -> None:
        self._node = node
        self.notices: list[Notice] = []
        self.alerts: list[str] = []  # Lines that are still to be printed while the job runs.

    def add(self, notice: Notice) -> None:
        """A notice that repeats is kept once."""
        notice = notice._replace(line=notice.line.encode(errors="replace").decode())
        if notice not in self.notices and len(self.notices) < MAX_NOTICES:
            self.notices.append(notice)
            if notice.kind == "power-cap":
                self.alerts.append(f"{self._node}: {notice.line}")
