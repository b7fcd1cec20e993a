import errno
import subprocess
import sys
from functools import partial

import psutil
import pytest

from lmloom.base import atomic
from lmloom.base.errors import NoRecords, TransientError, UserError, did_you_mean, explain
from lmloom.base.events import EventReader, Events, append, first_error
from lmloom.base.secrets import read_secret
from tests.projects import wait_until


def test_a_narrower_error_keeps_its_exit_status_through_the_events(tmp_path):
    reader = EventReader(tmp_path / "events")
    Events("ingest", partial(append, tmp_path / "events")).error("failed", NoRecords("None is left."))
    assert first_error(reader.read(), "failed").exit_status == 2


def test_a_folder_that_fails_half_way_leaves_the_old_one(tmp_path):
    with atomic.building(tmp_path / "model") as folder:
        (folder / "weights").write_text("old")
    with pytest.raises(RuntimeError), atomic.building(tmp_path / "model") as folder:
        (folder / "weights").write_text("new")
        raise RuntimeError
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert (tmp_path / "model" / "weights").read_text() == "old"


def test_a_file_from_a_newer_release_is_refused(tmp_path):
    atomic.write_json(tmp_path / "index.json", {"format_version": 2})
    with pytest.raises(UserError, match="Upgrade lmloom"):
        atomic.read_json(tmp_path / "index.json", 1)


def test_an_error_keeps_its_kind_between_processes_and_half_a_line_waits(tmp_path):
    path = tmp_path / "events.jsonl"
    Events("train", partial(append, path)).info("before the reader")
    reader = EventReader(path)
    Events("train", partial(append, path)).error("failed", TransientError("lost"))
    with path.open("a") as file:
        file.write('{"kind": ')
    events = reader.read()
    assert len(events) == 1
    assert isinstance(first_error(events, "failed"), TransientError)
    with path.open("a") as file:
        file.write('"late"}\n')
    assert reader.read() == [{"kind": "late"}]


def test_secrets_reach_neither_errors_nor_events(tmp_path, monkeypatch):
    monkeypatch.setenv("HOOK", "slack://token-one json://127.0.0.1/token-two")
    read_secret("HOOK")
    text = "json://127.0.0.1/token-two and mongodb://me:p@ss@db/x"
    Events("snapshot", partial(append, tmp_path / "events.jsonl")).warn(text)
    assert str(UserError(text)) == "*** and mongodb://me:***@db/x"
    assert "*** and mongodb://me:***@db/x" in (tmp_path / "events.jsonl").read_text()


def test_a_full_disk_is_the_users_to_fix_and_a_lost_connection_can_pass():
    assert "Free some disk" in str(explain(OSError(errno.ENOSPC, "No space left on device", "x")))
    assert isinstance(explain(ConnectionResetError()), TransientError)
    assert not isinstance(explain(KeyError("x")), TransientError | UserError)


@pytest.mark.slow
def test_a_child_ends_when_its_supervisor_is_killed(tmp_path):
    child = "import os, time; from lmloom.base.processes import *; watch_parent(lambda: os._exit(0)); time.sleep(300)"
    parent = (
        "import sys, time; from pathlib import Path; from lmloom.base.processes import supervised\n"
        f"with supervised([sys.executable, '-c', {child!r}], Path(), Path('log')) as p:\n"
        "    print(p.pid, flush=True); time.sleep(300)"
    )
    with subprocess.Popen([sys.executable, "-c", parent], cwd=tmp_path, stdout=subprocess.PIPE) as supervisor:
        orphan = psutil.Process(int(supervisor.stdout.readline()))
        supervisor.kill()
    assert wait_until(lambda: not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE, 60)


def test_a_file_appears_whole_or_not_at_all(tmp_path):
    atomic.write_text(path := tmp_path / "production.json", "old")
    with pytest.raises(RuntimeError), atomic.replacing(path) as aside:
        aside.write_text("half of the n")
        assert path.read_text() == "old"
        raise RuntimeError
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "old")]


def test_a_hint_of_the_callers_stands_in_only_if_no_word_is_near():
    assert did_you_mean("txet", ["text"], otherwise="Look again.") == "Did you mean `text`?"
    hints = [did_you_mean("zzz", ["text"], otherwise=each) for each in ("Look again.", "", None)]
    assert hints == ["Look again.", "", "Known: text."]
