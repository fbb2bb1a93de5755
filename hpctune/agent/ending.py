"""How the ranks of a node ended, gathered as they go."""

from dataclasses import dataclass


@dataclass
class RankEnds:
    interrupted: bool = False
    without_status: int = 0
    failure: int | None = None  # the first exit status that was not 0
    _is_unknown: bool = False

    def add(self, exit_status: int | None) -> None:
        """None means that the rank may well have failed: its wrapper was killed, or it vanished early."""
        if exit_status is None:
            self._is_unknown = True
        elif exit_status != 0 and self.failure is None:
            self.failure = exit_status

    @property
    def exit_status(self) -> int | None:
        """Of the node, once all of its ranks have ended."""
        if self.failure is not None:
            return self.failure
        return None if self._is_unknown else 0
