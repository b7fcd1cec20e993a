"""What a run and a cleaning do when a DVC remote fails them."""

from unittest.mock import Mock

import pytest

from lmloom.base.errors import Interrupted, LmloomError, TransientError, UserError
from lmloom.flows import stages
from lmloom.flows.dvc import bucket
from lmloom.storage.folder_store import FolderStore


def test_a_run_goes_on_without_a_failed_transfer_but_not_after_a_stop(monkeypatch):
    failures = [LmloomError("Refused."), TransientError("Too slow."), Interrupted("Interrupted.")]
    monkeypatch.setattr(stages, "dvc", Mock(transfer=Mock(side_effect=failures)))
    run, events = stages.Stages(Mock(stages=["train"]), Mock(), None), Mock()
    assert [run._transfer("push", events, None) for _ in range(2)] == [False, False]
    with pytest.raises(Interrupted):
        run._transfer("push", events, None)
    assert events.warn.call_count == 2


def test_a_damaged_entry_is_unused_but_one_that_cannot_be_read_is_not(tmp_path, monkeypatch):
    (runs := tmp_path / "stage-cache" / "runs").mkdir(parents=True)
    (runs / "needed").write_text("outs: [{md5: abc}]")
    (runs / "damaged").write_text("outs: [")
    store = FolderStore(tmp_path)
    assert bucket.unused(store, {"abc"}) == ["stage-cache/runs/damaged"]
    monkeypatch.setattr(store, "read", Mock(side_effect=UserError("Access is denied.")))
    with pytest.raises(UserError, match="denied"):
        bucket.unused(store, {"abc"})
