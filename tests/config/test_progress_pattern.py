import pytest

from hpctune.config.progress_pattern import check_pattern
from hpctune.model.errors import HpctuneError


@pytest.mark.parametrize("pattern", ["step (", "*", "(a{5000}){5000}", "(" * 499 + ")" * 499, "x" * 2000])
def test_a_bad_pattern_gets_one_line(pattern):
    with pytest.raises(HpctuneError, match=r"^--progress cannot be .* Give a regular expression[^\n]*$"):
        check_pattern(pattern, "--progress")


def test_a_usual_one_is_taken():
    assert check_pattern(r"^\d{4}-\d{2}-\d{2} \d{2}:\d{2}:\d{2},\d{3} step (\d+)", "--progress") is None
