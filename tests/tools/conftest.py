import pytest


@pytest.fixture(autouse=True)
def _no_engine(apart_from_this_machine):
    pass


@pytest.fixture
def host(tmp_path, monkeypatch, apart_from_this_machine):
    from support.fake_host import FakeHost

    monkeypatch.setenv("KILN_HOST_ROOT", str(tmp_path / "host"))
    return FakeHost(tmp_path / "host")
