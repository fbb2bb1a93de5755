"""Finds the numbers in a Python frame that might count a loop's steps, and reads them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from hpctune.sampling.python.interpreter import RunningFrame
from hpctune.sampling.python.objects import TAG_BITS, Namespace, ObjectReader, TornError

STEP_NAME = re.compile(r"(?i)step|iter(?!ator|able)|batch(?!_?size)|^n?it$")
_WAIT_NAME = re.compile(r"(?i)poll|wait|spin|retr[yi]|tries|attempt|tick|sleep|idle|beat|elapsed|sec|byte")
_SLEEP_NAME = re.compile(r"(?i).*sleep.*|wait|acquire|select|poll")
_LOOP_SLOTS = 12  # A frame's iterators lie at the bottom of its stack of values.
_NESTED_ITERATORS = 4  # as in enumerate(tqdm(zip(...)))
_MAX_VARIABLES = 512
_MAX_CACHED = 4096

# For each iterator, the word of it that counts up, or that holds the number of items left.
_COUNTS_UP = {
    "list_iterator": 0,
    "tuple_iterator": 0,
    "iterator": 0,  # over any sequence, such as a NumPy array
    "enumerate": 0,
    "itertools.islice": 4,
}
_COUNTS_DOWN = {"dict_keyiterator": 4, "dict_valueiterator": 4, "dict_itemiterator": 4, "set_iterator": 3}


class CounterPlace(NamedTuple):
    """Where a number lies, starting from a frame."""

    slot: int | None  # None for a global variable
    variable: str = ""  # empty for the iterator of a `for` loop
    attribute: str = ""  # of the object that the variable holds

    @property
    def is_iterator(self) -> bool:
        return not self.variable

    @property
    def name(self) -> str:
        return self.attribute or self.variable


class CounterReader:
    def __init__(self, objects: ObjectReader) -> None:
        self._objects, self._layout = objects, objects.layout
        self._variables: dict[int, list[str]] = {}  # by code object
        self._attributes: dict[int, list[str]] = {}  # those that may be counts, by an object's key table

    def values_in(self, frame: RunningFrame) -> Iterator[tuple[CounterPlace, int]]:
        """Every candidate with its present value."""
        objects, names = self._objects, self._variable_names(frame.code)
        for slot, address in enumerate(self._slots(frame.address, frame.code)):
            with suppress(TornError):  # Slots above the top of the stack hold stale pointers.
                if address and slot < len(names):
                    yield from self._values_of(CounterPlace(slot, names[slot]), address)
                elif address and (position := self._position(address)) is not None:
                    yield CounterPlace(slot), position
        if frame.frame.name == frame.frame.module:  # It is a module's top level.
            namespace = self._globals(frame.address)
            for name in objects.names_in(namespace)[-_MAX_VARIABLES:]:
                with suppress(TornError):
                    if name and not name.startswith("__") and (address := objects.look_up(namespace, name)):
                        yield from self._values_of(CounterPlace(None, name), address)

    def read(self, frame: RunningFrame, counter: CounterPlace, last: int | None = None) -> int | None:
        """None if it is gone. `last` is the reading before."""
        with suppress(TornError):
            value = self._read_once(frame, counter)
            if counter.is_iterator or value == last:
                return value
            # An integer may be freed and its memory reused between two reads, so two readings must agree.
            for _ in range(3):
                before, value = value, self._read_once(frame, counter)
                if value == before:
                    return value
        return None

    def is_data_loader(self, frame: RunningFrame, counter: CounterPlace) -> bool:
        """Whether the loop runs over a DataLoader of PyTorch, as it is or inside `enumerate`."""
        objects = self._objects
        with suppress(TornError):
            if counter.is_iterator and counter.slot is not None:
                address = self._slot(frame.address, counter.slot)
                if objects.type_name(address) == "enumerate":
                    address = objects.field(address, 1)
                return objects.type_name(address).endswith("DataLoaderIter")
        return False

    def may_sleep(self, frame: RunningFrame) -> bool:
        """Whether its code names any of the functions with which Python lets time pass."""
        objects = self._objects
        names = objects.tuple_items(objects.pointer(frame.code + self._layout.code_names))
        return any(_SLEEP_NAME.fullmatch(objects.name(name)) for name in names)

    def _read_once(self, frame: RunningFrame, counter: CounterPlace) -> int | None:
        objects = self._objects
        objects.refresh()
        if objects.pointer(frame.address + self._layout.frame_code) & ~TAG_BITS != frame.code:
            return None
        if counter.slot is None:
            address = objects.look_up(self._globals(frame.address), counter.variable)
        else:
            address = self._slot(frame.address, counter.slot)
        if counter.is_iterator:
            return self._position(address)
        address = self._out_of_cell(address)
        if counter.attribute:
            return self._attribute(address, counter.attribute)
        return objects.natural_number(address)

    def _values_of(self, variable: CounterPlace, address: int) -> Iterator[tuple[CounterPlace, int]]:
        address = self._out_of_cell(address)
        if (number := self._objects.natural_number(address)) is not None:
            if not _WAIT_NAME.search(variable.name):
                yield variable, number
        elif self._objects.type_name(address) not in ("module", "function", "type"):
            for name in self._counting_attributes(address):
                if (number := self._attribute(address, name)) is not None:
                    yield variable._replace(attribute=name), number

    def _counting_attributes(self, address: int) -> list[str]:
        """Such as a trainer's `global_step`, or the count of a progress bar that is updated by hand."""
        if not (namespace := self._objects.attributes(address)):
            return []
        if namespace.keys not in self._attributes:
            if len(self._attributes) > _MAX_CACHED:
                self._attributes.clear()
            names = self._objects.names_in(namespace)
            found = [name for name in names if STEP_NAME.search(name) and not _WAIT_NAME.search(name)]
            self._attributes[namespace.keys] = ["n"] if "last_print_n" in names else found
        return self._attributes[namespace.keys]

    def _position(self, address: int, depth: int = 0) -> int | None:
        """A number that rises by one with each item that an iterator gives."""
        if address & TAG_BITS:  # From 3.15 on, a loop over a sequence keeps a bare index in its slot.
            return address >> 2
        objects, kind = self._objects, self._objects.type_name(address)
        if kind == "range_iterator":
            return -objects.field(address, 2) if self._layout.minor >= 12 else objects.field(address, 0)
        if kind in _COUNTS_UP:
            position = objects.field(address, _COUNTS_UP[kind])
            return position if position < 1 << 62 else None  # An exhausted one may hold -1.
        if kind in _COUNTS_DOWN:
            return -objects.field(address, _COUNTS_DOWN[kind])
        if kind.endswith("DataLoaderIter"):
            return self._attribute(address, "_num_yielded")
        if depth >= _NESTED_ITERATORS:
            return None
        if kind in ("zip", "map"):
            inner = objects.tuple_items(objects.field(address, 1 if kind == "zip" else 0))
            return self._first_position(inner, depth)
        return self._generator_position(address, depth) if kind == "generator" else None

    def _generator_position(self, address: int, depth: int) -> int | None:
        """That of the generator's own loop. tqdm's counts its items in `n`, whatever it wraps."""
        objects, minor = self._objects, self._layout.minor
        if minor < 11:
            frame = objects.field(address, 0)
        else:  # The frame lies inside the generator.
            frame = address + objects.body + (64 if minor == 11 else 56)
        code = objects.pointer(frame + self._layout.frame_code) & ~TAG_BITS
        names, slots = self._variable_names(code), self._slots(frame, code)
        if "last_print_n" in names and "n" in names and slots[names.index("n")]:
            return objects.natural_number(slots[names.index("n")])
        return self._first_position(slots[len(names) :], depth)

    def _first_position(self, iterators: list[int], depth: int) -> int | None:
        for address in filter(None, iterators):
            with suppress(TornError):
                if (position := self._position(address, depth + 1)) is not None:
                    return position
        return None

    def _attribute(self, address: int, name: str) -> int | None:
        namespace = self._objects.attributes(address)
        value = self._objects.look_up(namespace, name) if namespace else 0
        return self._objects.natural_number(value) if value else None

    def _out_of_cell(self, address: int) -> int:
        """A variable that an inner function uses lives in a cell."""
        return self._objects.field(address, 0) if self._objects.type_name(address) == "cell" else address

    def _globals(self, frame: int) -> Namespace:
        return self._objects.dictionary(self._objects.pointer(frame + self._layout.frame_globals))

    def _slot(self, frame: int, slot: int) -> int:
        return _untagged(self._objects.pointer(frame + self._layout.frame_slots + 8 * slot))

    def _slots(self, frame: int, code: int) -> list[int]:
        stack_size = self._objects.pointer(code + self._layout.code_stack_size) & 0xFFFFFFFF
        count = len(self._variable_names(code)) + min(stack_size, _LOOP_SLOTS)
        return [_untagged(each) for each in self._objects.pointers(frame + self._layout.frame_slots, count)]

    def _variable_names(self, code: int) -> list[str]:
        if code not in self._variables:
            objects = self._objects
            if objects.type_name(code) != "code":
                raise TornError("not a code object")
            if len(self._variables) > _MAX_CACHED:
                self._variables.clear()
            groups = [objects.tuple_items(objects.pointer(code + at)) for at in self._layout.code_variables]
            self._variables[code] = [objects.name(name) or "?" for group in groups for name in group]
        return self._variables[code]


def _untagged(slot: int) -> int:
    """A pointer loses its flags. With both of them set, the slot holds a number and stays as it is."""
    return slot if slot & TAG_BITS == TAG_BITS else slot & ~TAG_BITS
