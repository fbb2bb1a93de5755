"""How memory-bound each function is taken to be. No real counter here could tell."""

from contextlib import suppress
from fnmatch import fnmatchcase

from hpctune.model.errors import HpctuneError
from hpctune.model.settings import CallPath

BY_CONVENTION = [("*compute_bound*", 0.0), ("*memory_bound*", 1.0)]
DEFAULT_SHARE = 0.7


class Profile:
    def __init__(self, text: str) -> None:
        """`text` is as the user gave it: "Pair*=0.2,*fft*=0.8"."""
        self._rules = [_rule(part) for part in text.split(",") if part.strip()] + BY_CONVENTION

    def memory_share(self, path: CallPath) -> float:
        """That of the innermost function that a rule names."""
        for name in reversed(path):
            for pattern, share in self._rules:
                if fnmatchcase(name, pattern):
                    return share
        return DEFAULT_SHARE


def _rule(text: str) -> tuple[str, float]:
    pattern, _, number = text.rpartition("=")
    with suppress(ValueError):
        if pattern.strip() and 0 <= float(number) <= 1:
            return pattern.strip(), float(number)
    raise HpctuneError(
        f"--virtual-profile cannot hold {text!r}: write PATTERN=SHARE, with a share from 0 to 1."
    )
