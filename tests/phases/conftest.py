import json

import pytest
from threadpoolctl import threadpool_limits

from hpctune.cli.app import main
from hpctune.phases.model import PhaseModel
from hpctune.phases.options import TrainOptions
from hpctune.views.phases.files import save_model
from tests.support import traces


@pytest.fixture(autouse=True)
def _one_thread():
    """Small matrices, on a machine that may be busy."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def model():
    """Knows every generated kernel but `ramp`."""
    with threadpool_limits(1):
        return PhaseModel.train(traces.example_set(10, ("flat", "wave", "step")), TrainOptions())


@pytest.fixture(scope="session")
def model_file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "kernels.model"
    save_model(model, path)
    return path


@pytest.fixture
def cli(capsys):
    """Runs a command. Gives its JSON or its text, or with `fails` its one line of error."""

    def run(*arguments, fails=False):
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert status == (2 if fails else 0), err
        if fails:
            assert out == "" and len(err.splitlines()) == 1
            return err
        return json.loads(out) if "--json" in arguments else out

    return run
