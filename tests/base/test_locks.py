import fcntl
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from lmloom.base.locks import is_held, locked, required, shared, tried


@pytest.mark.parametrize("hold", [locked, tried, shared])
def test_a_holder_of_any_kind_is_seen(tmp_path, hold):
    path = tmp_path / "locks" / "run"
    assert not is_held(path)
    with hold(path), tried(path) as is_ours:
        assert (is_held(path), is_ours) == (True, False)
    assert not is_held(path)


def tries(path):
    with tried(path) as is_ours:
        return is_ours


def requires(path):
    with required(path, "Another run is using it."):
        return True


def shares(path):
    with shared(path):
        return True


def locks_without_a_notice(path):
    notices = []
    with locked(path, lambda: notices.append("busy")):
        return not notices


def finds_it_free(path):
    return not is_held(path)


@pytest.mark.parametrize("other", [tries, requires, shares, locks_without_a_notice, finds_it_free])
def test_asking_disturbs_nobody(tmp_path, monkeypatch, other):
    """The other thread comes at the worst moment: just as the question has found the lock free."""
    path, flock, outcomes = tmp_path / "run", fcntl.flock, []
    path.touch()

    def flock_and_let_the_other_come(file, operation):
        flock(file, operation)
        if operation & fcntl.LOCK_NB and not outcomes:
            monkeypatch.undo()
            outcomes.append(threads.submit(other, path))
            wait(outcomes, timeout=0.2)

    with ThreadPoolExecutor(1) as threads:
        monkeypatch.setattr(fcntl, "flock", flock_and_let_the_other_come)
        assert not is_held(path)
    assert [each.result() for each in outcomes] == [True]
