"""The one kind of error that users see."""


class HpctuneError(Exception):
    """A fault the user can fix. Its text is one line: what happened, and what to do."""
