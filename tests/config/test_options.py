import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctune import config
from hpctune.config.run_options import RunOptions, as_flags, resolve, split_arguments
from hpctune.model.errors import HpctuneError


def parse(*flags):
    return resolve(split_arguments([*flags, "--", "app"])[0])


def test_flags_beat_variables_which_beat_the_users_file_and_then_the_sites(monkeypatch):
    Path(os.environ["HPCTUNE_SITE_CONFIG"]).write_text(
        "seed = 1\nalpha = 0.4\n[run]\nmax-slowdown = 1\ngamma = 0.1\n"
    )
    config.user_file().parent.mkdir()
    config.user_file().write_text('[Run]\nMax_Slowdown = 2\nalpha = 0.3\npolicy = "paper"\nepsilon = 0.5\n')
    monkeypatch.setenv("HPCTUNE_POLICY", "Monitor")
    monkeypatch.setenv("HPCTUNE_EPSILON", "0.6")
    expected = RunOptions(seed=1, gamma=0.1, max_slowdown=2, alpha=0.3, policy="monitor", epsilon=0.7)
    assert parse("--epsilon", "0.7") == expected


@pytest.mark.parametrize("typed", ["2.5", "2.5%", " 2.50 ", "+2.5", "02.5", "25e-1"])
def test_a_number_may_be_typed_as_people_do(typed):
    assert parse("--max-slowdown", typed).max_slowdown == 2.5


@pytest.mark.parametrize(
    "flags",
    [
        ["--max-slowdown", "nan"],
        ["--max-slowdown", "-1"],
        ["--max-slowdown", "2,5"],
        ["--policy", "fast"],
        ["--core-mhz", "2.4"],
        ["--core-mhz", "2400000"],
        ["--virtual-profile", "f=2"],
        ["--colour"],
    ],
)
def test_a_bad_flag_is_named_in_one_line(flags):
    with pytest.raises(HpctuneError, match=flags[0]) as caught:
        parse(*flags)
    assert "\n" not in str(caught.value)


def test_the_programs_own_flags_are_not_ours_even_without_the_separator():
    assert split_arguments(["--seed", "1", "app", "--seed", "2"]) == ({"seed": 1}, ["app", "--seed", "2"])


@given(
    st.builds(
        RunOptions,
        out=st.none() | st.from_regex(r"/[a-z =\-é$*]+", fullmatch=True),
        policy=st.sampled_from(["paper", "guarded"]),
        max_slowdown=st.floats(0, 100),
        alpha=st.floats(0, 1),
        seed=st.none() | st.integers(0, 999),
        virtual_node=st.booleans(),
    )
)
def test_options_reach_the_ranks_of_a_prefixed_line_unchanged(options):
    assert parse(*as_flags(options)) == options


@pytest.mark.parametrize("part", ["a", ' "a.b" ', "'\\'", '"\\""'])
@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "[[{}]]", "x = {{ {} = 1 }}", "{}"])
def test_a_key_of_very_many_parts_is_refused_before_it_is_parsed(tmp_path, monkeypatch, form, part):
    monkeypatch.setattr("tomllib.loads", lambda _: pytest.fail("parsed"))
    (tmp_path / "c.toml").write_text(form.format(".".join([part] * 40_000)))
    with pytest.raises(HpctuneError, match="over 8 dotted parts"):
        config.read_file(tmp_path / "c.toml")


def test_dots_in_comments_and_values_are_no_key(tmp_path):
    name = ".".join("abcdefghijkl")
    (tmp_path / "c.toml").write_text(f"# {'.' * 300} see {name}\nrun.out = '{name}'\n")
    assert config.read_file(tmp_path / "c.toml") == {"run": {"out": name}}


def test_a_file_may_give_the_clocks_to_tune_as_a_list():
    Path(os.environ["HPCTUNE_SITE_CONFIG"]).write_text('[run]\ntune = ["core", "gpu"]\n')
    assert parse().tune == "core,gpu"
