import pytest

from hpctune.model.account import Entry, NodeAccount, job_saving, offset_range_w

# 4% more time for 7 W less of a metered 100 W: it pays only if little else draws power meanwhile.
ENTRY = Entry(("main",), 104, 104 * 93, lost_s=4, saved_j=100 * 100 - 104 * 93, sigma_s=0.05, sigma_j=5)


@pytest.mark.parametrize("true_w", [55, 110, 300])
def test_the_interval_covers_the_range_of_a_guessed_offset(true_w):
    guessed = job_saving([(NodeAccount([ENTRY], True, 104, offset_range_w=offset_range_w(110)), 110)]).energy
    known = job_saving([(NodeAccount([ENTRY], True, 104), true_w)]).energy

    assert guessed.low <= known.low and known.high <= guessed.high
    assert guessed.low < 0 < guessed.high and known.high - known.low < 1
