"""Tells a launcher's options from its program. A wrapper in any other place would stop the job.

Each option of doubtful length gives a line several readings. A word is taken for the program only if no
other reading leads to one that could be a program too.
"""

import os
import re

from hpctune.slurm.launchers.grammar import LIBRARY, Grammar, LauncherOption


class OptionReadings:
    """Every way in which a launcher may read the words up to the next lone colon."""

    def __init__(self, words: list[str], grammar: Grammar) -> None:
        self.words = words
        self.options: dict[int, LauncherOption] = {}  # by the index of their word
        self.operands: list[int] = []  # where the options may end
        reached = {0}
        for index, word in enumerate(words):
            if index not in reached:
                continue
            if word == "--":
                self.operands.append(index + 1)
            elif word.startswith("-") and word != "-":
                option = self.options[index] = grammar.read_option(
                    word, "".join(words[index + 1 : index + 2])
                )
                reached.update(index + 1 + count for count in option.values)
            else:
                self.operands.append(index)
        self.operands = sorted(set(self.operands) - {len(words)})

    @property
    def doubtful(self) -> list[str]:
        return [self.words[index] for index, option in self.options.items() if len(option.values) > 1]

    def program(self, search_path: str | None) -> int | str:
        """Its index, or why that is not sure. There must be an operand."""
        words, folders = self.words, f"{search_path or os.defpath}:."
        possible = [index for index in self.operands if _may_be_program(words[index], folders)]
        first = (possible or self.operands)[0]
        if self.doubtful:
            if len(possible) == 1 and find_executable(words[first], folders):
                return first
            return f"{words[first]!r} could be the program or the value of {self.doubtful[0]!r}"
        # The program may exist on the compute nodes only. But a launcher's next release may also have
        # changed an option, and then the real program stands beside this word.
        beside = words[max(first - 1, 0) : first + 2] if self.options else []
        if possible and (
            find_executable(words[first], folders) or not any(find_executable(w, folders) for w in beside)
        ):
            return first
        return f"{words[first]!r} stands where the program should, and is not found as one"


def find_executable(word: str, search_path: str | None) -> str | None:
    """Like shutil.which, whose import costs each rank more than all of this package."""
    folders = [""] if "/" in word else (search_path or os.defpath).split(os.pathsep)
    paths = (os.path.join(folder, word) for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def _may_be_program(word: str, search_path: str) -> bool:
    """A word that is not found here may be found on a compute node, unless it is plainly something else."""
    if find_executable(word, search_path):
        return not re.search(LIBRARY, word)
    is_value = re.fullmatch(r"[\d.]*|[^/.$][^/]*[:=,].*", word) or re.search(LIBRARY, word)
    return not (is_value or os.path.exists(word))
