"""Collects what a run has to tell its user."""

from hpctune.model.notices import Notice

MAX_NOTICES = 20


class NoticeLog:
    def __init__(self, node: str) -> None:
        self._node = node
        self.notices: list[Notice] = []
        self.alerts: list[str] = []  # Lines that are still to be printed while the job runs.
        self._said: set[str] = set()  # by a watcher, of its own accord

    def add(self, notice: Notice, was_said: bool = False) -> None:
        """A notice that repeats is kept once. A flood of one kind never hides the first of another."""
        notice = notice._replace(line=notice.line.encode(errors="replace").decode())
        if was_said:
            self._said.add(notice.line)
        has_room = len(self.notices) < MAX_NOTICES or all(kind != notice.kind for kind, _ in self.notices)
        if has_room and notice not in self.notices:
            self.notices.append(notice)
            if notice.kind == "power-cap":
                self.alerts.append(f"{self._node}: {notice.line}")

    def was_said(self, kind: str, line: str) -> bool:
        """Whether the user has read it while the job ran. Each node prints its own lines on the cap."""
        return line in self._said or (kind == "power-cap" and f"{self._node}: {line}" not in self.alerts)
