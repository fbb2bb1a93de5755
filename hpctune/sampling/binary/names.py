"""From a linker symbol to the name that its author wrote."""

import ctypes
import re
from collections.abc import Callable
from functools import cache

from hpctune.sampling.memory import libc

_FORTRAN_SPELLINGS = (
    r"__(\w+?)(?:\.(\w+?))?_MOD_(\w+)",  # gfortran, with a submodule or without
    r"([a-z][a-z0-9_]*?)_mp_([a-z0-9_]+)_",  # Intel
    r"_Q(?:M([a-z0-9_]+))?(?:S[a-z0-9_]+)*(?:F([a-z0-9_]*))?P([a-z0-9_]+)",  # LLVM flang
    r"([a-z][a-z0-9_]*[a-z0-9])_",  # outside any module, with every compiler
)
_SUFFIX = r"\.(?:\d+|cold|part|isra|constprop|lto_priv|llvm|localalias|__uniq|_omp_fn|omp_outlined\w*)\b"
_CPP_NOISE = r"\(anonymous namespace\)::|\[abi:\w+\]|^(?:non-virtual|virtual|covariant return) thunk to "
_CPP_TOKEN = r"\boperator(?:\(\)|<=>|<<=?|>>=?|->\*?|[<>]=?| [\w :*&]+)? ?|->|\w+|."


def source_name(symbol: str) -> str:
    """Drops argument lists, symbol versions and the suffixes of a compiler's clones (`.isra.0`).
    The body of an OpenMP region keeps its `._omp_fn.N`."""
    plain = symbol.partition("@")[0]
    stem = re.split(_SUFFIX, plain, maxsplit=1)[0]
    if not stem:
        return symbol
    outlined = re.search(r"\._omp_fn\.\d+|\.omp_outlined", plain)
    name = _cpp_name(stem.partition(".")[0]) if stem.startswith("_Z") else _fortran_name(stem)
    return name + outlined[0] if outlined else name


def _fortran_name(symbol: str) -> str:
    for spelling in _FORTRAN_SPELLINGS:
        if match := re.fullmatch(spelling, symbol):
            return "::".join(filter(None, match.groups()))
    return symbol


def _cpp_name(symbol: str) -> str:
    demangle = _demangler()
    address = demangle(symbol.encode(), None, None, None) if demangle else None
    if not address:
        return symbol
    signature = ctypes.string_at(address).decode(errors="replace")
    libc.free(ctypes.c_void_p(address))
    return _without_signature(signature) or symbol


@cache
def _demangler() -> Callable[..., int | None] | None:
    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return None
    demangle.restype = ctypes.c_void_p
    return demangle


def _without_signature(signature: str) -> str:
    """`void a::b<int>(int) const` becomes `a::b<int>`."""
    name = ""
    parentheses = brackets = 0
    after_arguments = False
    for token in re.findall(_CPP_TOKEN, re.sub(_CPP_NOISE, "", signature)):
        if token in ("(", ")"):
            parentheses += 1 if token == "(" else -1
            if not brackets:
                after_arguments = True
                continue
        if parentheses and not brackets:
            continue
        if after_arguments and token in (" ", "const", "volatile", "&"):
            name = "" if name == "decltype" else name
            continue
        after_arguments = False
        if not parentheses:
            brackets += {"<": 1, ">": -1}.get(token, 0)
        is_after_return_type = token == " " and not brackets and name.count("{") == name.count("}")
        name = "" if is_after_return_type else name + token
    return name
