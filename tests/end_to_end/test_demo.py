from tests.support.jobs import records, run


def test_the_demo_tunes_both_regions_and_shows_both_reports(tmp_path):
    result = run("hpctune", "demo", "--seconds", 18, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    report, _, phases = result.stdout.partition("$ hpctune phases")
    for shown in report, phases:
        assert "simulated" in shown
        assert "compute_bound" in shown
        assert "memory_bound" in shown
    (record,) = records(tmp_path / "hpctune-demo")
    assert {found.path[-1] for found in record.outcome.maps} == {"compute_bound", "memory_bound"}


def test_the_demo_says_when_it_cannot_write(tmp_path):
    (tmp_path / "file").touch()
    result = run("hpctune", "demo", "--out", tmp_path / "file/r")
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].endswith("give another --out.")
