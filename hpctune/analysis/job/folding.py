"""Shortens the call paths of a Python program to the functions that its author knows."""

from collections.abc import Collection, Mapping

from hpctune.model.settings import CallPath
from hpctune.regions.stacks import WAIT

# An operator such as `a @ b` enters a framework's compiled code with no Python function between.
_FRAMEWORK_NAMESPACES = ("torch::", "at::", "c10::", "xla::", "jax::", "tsl::", "tensorflow::")


def fold(path: CallPath, is_library: Mapping[str, bool], kept: Collection[str] = ()) -> CallPath:
    """Keeps the user's functions, and of each stretch of library code only its first public function.

    `is_library` has the names of the Python functions; all others are compiled. Public functions in
    `kept` stay too.
    """
    python = [is_library[name] for name in path if name in is_library]
    if python and all(python):  # The program itself is an installed package, so nothing would be left.
        return path
    folded = []
    in_library = has_entry = False
    for name in path:
        if is_library.get(name) is False:
            in_library = has_entry = False
        elif name in is_library or name.startswith(_FRAMEWORK_NAMESPACES):
            in_library = True
            if not _is_public(name) or (has_entry and name not in kept):
                continue
            has_entry = True
        elif in_library and name != WAIT and name not in kept:
            continue
        folded.append(name)
    return tuple(folded)


def _is_public(name: str) -> bool:
    """`Module._call_impl` is not, and neither is a decorator's inner function."""
    own_name = name.rpartition(".")[2]
    return "<locals>" not in name and (not own_name.startswith("_") or own_name.endswith("__"))
