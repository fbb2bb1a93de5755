"""The one kind of error that users see."""

from hpctune.model.notices import NoticeKind


class HpctuneError(Exception):
    """A fault the user can fix. Its text is one line: what happened, and what to do."""

    def __init__(self, *text: object, kind: NoticeKind | None = None) -> None:
        super().__init__(*text)
        self.kind = kind  # of the notice that it becomes, where a run goes on in spite of it
