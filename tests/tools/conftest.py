import pytest

from vllm_kiln.site.site import Site


@pytest.fixture(autouse=True)
def _no_engine(apart_from_this_machine):
    pass


@pytest.fixture(scope="session")
def conda_answers():
    return {}


@pytest.fixture
def conda_solved_once(conda_answers, site_mirror, monkeypatch):
    """rattler answers each question about a channel once in a run, as each costs a new Python."""
    call_in_child = Site.call_in_child

    def remembered(site, *question):
        key = repr((question, site_mirror.conda_records))
        if key not in conda_answers:
            conda_answers[key] = call_in_child(site, *question)
        return list(conda_answers[key])

    monkeypatch.setattr(Site, "call_in_child", remembered)


@pytest.fixture
def conda_solved_anew(conda_answers):
    """For a test of how rattler reaches the channel, or of what it leaves behind."""
    conda_answers.clear()
