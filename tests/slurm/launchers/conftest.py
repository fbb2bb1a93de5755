import pytest


@pytest.fixture
def install(tmp_path, monkeypatch):
    """An empty working directory and PATH, and a way to put programs there. `bin/` is the PATH."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def install(name, text="", link_to=None):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if link_to:
            path.symlink_to(link_to)
        else:
            path.write_text(text)
            path.chmod(0o755)
        return path

    return install
