"""Tells a signal sent to the wrapper alone from one sent to its whole process group.

The job gets the second kind by itself, so forwarding it would deliver it twice. Nothing in a signal
says which kind it is; but an idle process in the same group gets only the second.
"""

import os
import signal

from hpctune.rank.children import fork_helper, wait_readable

# Slurm's process trackers signal a step's processes one by one.
STRAGGLER_S = 0.01
ANSWER_S = 1.0


class GroupListener:
    def __init__(self) -> None:
        questions, self._questions = os.pipe()
        self._answers, answers = os.pipe()
        self.descriptors = (self._questions, self._answers)
        self._trusted = True
        self.pid = fork_helper("hpctune-signals", lambda: _answer(questions, answers), (questions, answers))
        os.close(questions)
        os.close(answers)

    def also_got(self, number: int) -> bool:
        """False when in doubt: a signal delivered twice does less harm than one lost."""
        answer = b""
        if self._trusted:
            os.write(self._questions, bytes([number]))
            if wait_readable([self._answers], ANSWER_S):
                answer = os.read(self._answers, 1)
        self._trusted = bool(answer)
        return answer == b"y"


def _answer(questions: int, answers: int) -> None:
    while question := os.read(questions, 1):
        os.write(answers, b"y" if signal.sigtimedwait({question[0]}, STRAGGLER_S) else b"n")
