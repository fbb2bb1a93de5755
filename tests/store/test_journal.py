from pathlib import Path

import pytest

from hpctune.model.errors import HpctuneError
from hpctune.store.journal import Grant, Journal, Saved, read_record, write_record

SAMPLES = Path(__file__).parents[1] / "formats/node-state-1"


def test_version_1_opens(tmp_path):
    journal, grant = read_record(SAMPLES / "journal.json", Journal), read_record(SAMPLES / "loan.json", Grant)
    assert journal.values[1] == Saved("/dev/cpu/0/msr_safe", 0x0C1E, 0x620)
    assert (grant.token, grant.uid, grant.files[0].mode) == (journal.grant_token, 1000, 0o644)
    write_record(tmp_path / "loan.json", grant, 0o644)
    assert read_record(tmp_path / "loan.json", Grant) == grant
    assert [path.name for path in tmp_path.iterdir()] == ["loan.json"]


@pytest.mark.parametrize(
    ("text", "advice"), [('{"version": 2}', "newer hpctune"), ("", "by hand"), ("[]", "by hand")]
)
def test_a_record_that_cannot_be_trusted_is_refused(tmp_path, text, advice):
    (tmp_path / "journal.json").write_text(text)
    with pytest.raises(HpctuneError, match=advice):
        read_record(tmp_path / "journal.json", Journal)
