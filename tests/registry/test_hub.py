"""What goes to the Hub and what `check` says of a token, against a stand-in for the Hub's API."""

import json
from unittest.mock import Mock

import pytest
from huggingface_hub import constants

import lmloom
from lmloom import UserError
from lmloom.base.errors import TransientError
from lmloom.base.hashing import hash_file
from lmloom.base.workspace import STAGES, Workspace
from lmloom.flows.workspace import CheckedRun
from lmloom.params.load import load
from lmloom.params.schema import HubSettings
from lmloom.registry import hub
from lmloom.registry.versions import Versions, identity_of
from lmloom.storage.folder_store import FolderStore
from lmloom.stored.run_state import RunState
from tests.servers import serving_with_headers

SETTINGS = HubSettings(repo="team/loom")


class Hub:
    """The repository `team/loom`. `access` is the status of the question whether the token may write there."""

    def __init__(self):
        self.files, self.is_private, self.access = set(), True, 200
        self.account = {"name": "me", "orgs": [{"name": "Team", "roleInOrg": "write"}]}
        self.token = {"role": "write"}

    def __call__(self, address, body):
        status, value = self._respond(address, body)
        return status, value, {"X-Error-Code": "RepoNotFound"} if status == 404 else {}

    def _respond(self, address, body):
        path, url = address.partition("?")[0], f"{constants.ENDPOINT}/team/loom"
        if path == "/api/whoami-v2":
            return 200, {**self.account, "auth": {"accessToken": self.token}}
        if path.endswith("/auth-check/write"):
            return self.access, {}
        if path.endswith("/preupload/main"):
            files = json.loads(body)["files"]
            return 200, {"files": [{**each, "uploadMode": "regular", "shouldIgnore": False} for each in files]}
        if path.endswith("/commit/main"):
            for line in map(json.loads, body.splitlines()[1:]):
                (self.files.add if line["key"] == "file" else self.files.remove)(line["value"]["path"])
            return 200, {"commitUrl": f"{url}/commit/{'a' * 40}", "commitOid": "a" * 40}
        siblings = [{"rfilename": name} for name in self.files]
        return 200, {"id": "team/loom", "url": url, "private": self.is_private, "siblings": siblings}


@pytest.fixture
def remote(monkeypatch):
    with serving_with_headers(remote := Hub()) as port:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("HF_ENDPOINT", constants.ENDPOINT)
        monkeypatch.setenv("HF_TOKEN", "hf_spindle_secret")
        yield remote


@pytest.mark.parametrize("is_last_known", [True, False])
def test_the_files_of_earlier_uploads_go_and_others_stay(remote, tmp_path, is_last_known):
    def upload(*names):
        (file := tmp_path / "file").write_text("{}")
        files = dict.fromkeys(names, (file, hash_file(file)))
        number = versions.reserve(identity_of(dict.fromkeys(names, "")))
        versions.add(number, files, {}, {}, {})
        assert hub.upload(versions, number, SETTINGS)

    versions = Versions(FolderStore(tmp_path / "registry"), "loom")
    others = {"LICENSE", "onnx/config.json", "quantize_config.json", "model-q4.safetensors", "adapter/NOTES.md"}
    remote.files |= others
    tokenizer = ["special_tokens_map.json", "added_tokens.json", "merges.txt", "additional_chat_templates/tools.jinja"]
    unusual = ["spiece.model"] * is_last_known  # Only the last upload's manifest knows such a name.
    upload(*(f"model/{name}" for name in ("tokenizer.json", *tokenizer, *unusual)), "adapter/adapter_config.json")
    if not is_last_known:
        versions.change_index(lambda index: index["uploaded"].clear())
    upload("model/tokenizer.json", "model/model.safetensors")
    assert remote.files == {"tokenizer.json", "model.safetensors", *others}


@pytest.mark.slow
def test_check_names_a_read_only_token(remote, project):
    remote.token = {"role": "read"}
    (finding,) = [each for each in lmloom.check(project.set({"publish.hub.repo": "team/loom"}).root) if each.error]
    assert finding.message == (
        "publish.hub: nothing can be uploaded to team/loom, since the token is read-only. "
        "Put a token with write access to the repository in HF_TOKEN."
    )


@pytest.mark.usefixtures("in_process")
def test_a_skipped_retraining_makes_up_for_the_failed_upload_of_a_promotion_by_hand(remote, project, monkeypatch):
    from lmloom.flows import pipeline

    def retrain():
        run = CheckedRun(Workspace.at(project.root), *load(project.root / "params.yaml"), STAGES)
        return pipeline._run_stages(run, RunState("flow run", 1, None, "series", ""), Mock())

    monkeypatch.setattr(pipeline, "Stages", lambda *_: Mock(run=lambda stage: project.stages(stage, start=stage)))
    project.set({"publish.hub.repo": "team/loom", "publish.min_documents": 1000, "train.max_steps": 1})
    assert (retrain(), remote.files) == (None, set())
    remote.is_private = False
    for attempt in (lambda: lmloom.Registry(project.root).promote(1), retrain):
        with pytest.raises(UserError, match="version 1 is in production, but was not uploaded"):
            attempt()
    remote.is_private = True
    assert "not changed since the last retraining" in retrain()
    assert "model.safetensors" in remote.files


def fine_grained(owner, permission):
    scope = {"entity": {"type": "org", "name": owner}, "permissions": [permission]}
    return {"role": "fineGrained", "fineGrained": {"global": [], "scoped": [scope]}}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"access": 403}, "403.* a token with write access in HF_TOKEN"),
        ({"is_private": False}, "which is public"),
        ({"access": 404, "account": {"name": "me", "orgs": []}}, "neither find nor create"),
        ({"access": 404, "account": {"name": "me", "orgs": [{"name": "team", "roleInOrg": "read"}]}}, "nor create"),
        ({"access": 404, "token": fine_grained("team", "repo.content.read")}, "nor create"),
        ({"access": 404, "token": fine_grained("me", "repo.write")}, "nor create"),
    ],
)
def test_check_names_what_would_stop_an_upload(remote, state, message):
    vars(remote).update(state)
    with pytest.raises(UserError, match=f"publish.hub: nothing can be uploaded to team/loom.*{message}"):
        hub.check(SETTINGS)


@pytest.mark.parametrize("status", [408, 429, 503])
def test_a_slow_or_busy_hub_is_tried_again_and_the_token_is_not_blamed(remote, status):
    remote.access = status
    with pytest.raises(TransientError, match=f"{status}.* Run again later"):
        hub.check(SETTINGS)


@pytest.mark.parametrize("state", [{}, {"access": 404}, {"access": 404, "token": fine_grained("team", "repo.write")}])
def test_check_passes_a_token_that_may_write_or_create(remote, state):
    vars(remote).update(state)
    assert hub.check(SETTINGS) == "me"
