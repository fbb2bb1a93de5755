"""Loops that stand still at each step until they are given a number of steps to go on for. For 3.9 on."""

import itertools
import sys

MANY = 10_000
steps_left = 0
global_step = 0


def pause():
    global steps_left
    if not steps_left:
        print(flush=True)
        steps_left = int(sys.stdin.readline() or sys.exit())
    steps_left -= 1


class _SingleProcessDataLoaderIter:
    def __init__(self):
        self._dataset, self._num_yielded = None, 0

    def __iter__(self):
        return self

    def __next__(self):
        self._num_yielded += 1


class Bar:
    """It has the variables of tqdm's."""

    def __init__(self):
        self.n = self.last_print_n = 0

    def __iter__(self):
        n, last_print_n = self.n, self.last_print_n  # noqa: F841
        for item in itertools.repeat(None):
            yield item
            n += 1


class Solver:
    def __init__(self):
        self.size, self.iteration = 7, 0


def batches():
    for start in range(0, 32 * MANY, 32):  # noqa: UP028
        yield start


ITERABLES = {
    "range": range(5, 3 * MANY, 3),
    "list": [None] * MANY,
    "tuple": (None,) * MANY,
    "dict": dict.fromkeys(range(MANY)).items(),
    "set": set(range(MANY)),
    "enumerate": enumerate(itertools.repeat(None)),
    "zip": zip(itertools.repeat(None), range(MANY)),
    "map": map(str, range(MANY)),
    "islice": itertools.islice(itertools.repeat(None), MANY),
    "generator": batches(),
    "bar": Bar(),
    "loader": _SingleProcessDataLoaderIter(),
}


def iterate(iterable):
    count = 0
    for _ in iterable:
        pause()
        count += 1  # noqa: SIM113
        if count == 303:
            return


def variables():
    global global_step
    local = shared = polls = 0
    solver, opened, bar = Solver(), Solver(), Bar()
    vars(opened)["extra"] = None  # Its attributes move to a dictionary of their own.
    while (lambda: shared)() < MANY:
        pause()
        local, shared, polls, global_step = local + 1, shared + 1, polls + 1, global_step + 1
        solver.iteration += 1
        opened.iteration += 1
        bar.n += 1


for each in ITERABLES.values():
    iterate(each)
variables()
