"""JSON for records that hold settings.

A setting is `[core, uncore]` in MHz, with null for the node's own value. Further axes follow as an object:
`[2400, null, {"gpu": 1110}]`.
"""

import json
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import msgspec

from hpctune.model.settings import FIRST_AXES, Setting

Record = TypeVar("Record")


class _StoredSetting(NamedTuple):
    core: int | None
    uncore: int | None
    further: dict[str, int] = {}  # noqa: RUF012


def _from_setting(value: object) -> list[object]:
    if not isinstance(value, Setting):
        raise NotImplementedError
    further = {axis: mhz for axis, mhz in value.items() if axis not in FIRST_AXES}
    first: list[object] = [value.get(axis) for axis in FIRST_AXES]
    return [*first, further] if further else first


def _to_setting(kind: type, value: Any) -> Setting:
    return _setting(msgspec.json.encode(value))


@lru_cache(4096)  # a large job's records spell the same few settings a million times
def _setting(spelled: bytes) -> Setting:
    core, uncore, further = msgspec.json.decode(spelled, type=_StoredSetting)
    return Setting(dict(zip(FIRST_AXES, (core, uncore), strict=True)) | further)


def encode(record: object) -> bytes:
    try:
        return msgspec.json.encode(record, enc_hook=_from_setting)
    except UnicodeEncodeError:  # an argument or a symbol that is not UTF-8
        plain = msgspec.to_builtins(record, enc_hook=_from_setting)
        return json.dumps(plain, ensure_ascii=False).encode(errors="replace")


def decode(data: bytes | str, kind: type[Record], *, strict: bool = True) -> Record:
    return msgspec.json.decode(data, type=kind, dec_hook=_to_setting, strict=strict)


class _Versioned(msgspec.Struct):
    version: int = 1


def version_of(data: bytes | str) -> int:
    return msgspec.json.decode(data, type=_Versioned, strict=False).version
