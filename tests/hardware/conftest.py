import pytest

from hpctune.hardware.session.acquisition import take_knobs
from hpctune.model.errors import HpctuneError


@pytest.fixture
def notices():
    return []


@pytest.fixture
def take(notices):
    """`take_knobs` on a fake node, or None with the reason among the notices. Restores at the end."""
    held = []

    def take(node, job_id=None, **options):
        try:
            held.append(take_knobs(node.roots, job_id, lambda notice: notices.append(notice.line), **options))
        except HpctuneError as error:
            notices.append(str(error))
            return None
        return held[-1]

    yield take
    for knobs in held:
        knobs.restore()
