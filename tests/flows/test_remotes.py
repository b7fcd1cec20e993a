"""What a run and a cleaning do when a DVC remote fails them."""

from unittest.mock import Mock

import pytest

from lmloom.base.errors import Interrupted, LmloomError, TransientError
from lmloom.flows import stages


def test_a_run_goes_on_without_a_failed_transfer_but_not_after_a_stop(monkeypatch):
    failures = [LmloomError("Refused."), TransientError("Too slow."), Interrupted("Interrupted.")]
    monkeypatch.setattr(stages, "dvc", Mock(transfer=Mock(side_effect=failures)))
    run, events = stages.Stages(Mock(stages=["train"]), Mock(), None), Mock()
    assert [run._transfer("push", events, None) for _ in range(2)] == [False, False]
    with pytest.raises(Interrupted):
        run._transfer("push", events, None)
    assert events.warn.call_count == 2
