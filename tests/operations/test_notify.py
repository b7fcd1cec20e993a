"""Messages as each kind of service receives them, on loopback."""

import email
import json
import socketserver
import threading
from contextlib import contextmanager

import pytest
from apprise.plugins.discord import NotifyDiscord
from apprise.plugins.slack import NotifySlack

from lmloom.base.processes import free_port
from lmloom.operations import notify
from lmloom.operations.notify import Audience, Notifier
from lmloom.params.operations import NotifySettings, StageSettings
from tests.projects import wait_until
from tests.servers import serving

LINK = "http://127.0.0.1:4200/runs/flow-run/1"
HOSTILE = (
    "@everyone <@123> <!channel> <#C1|x> [a](http://a.invalid) <b>bold</b> mongodb://me:s3cret-yarn@db/ " + "é" * 50_000
)
TOKEN = "t0ken" * 13


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(notify, "_WAITS", (0, 0, 0, 0))
    monkeypatch.setattr("apprise.url.URLBase.throttle", lambda *arguments, **options: None)


@pytest.fixture
def notifier(monkeypatch):
    @contextmanager
    def opened(urls, stages=None, **settings):
        monkeypatch.setenv("LMLOOM_NOTIFY", urls)
        audience = Audience("loom", NotifySettings(**settings), stages or {})
        with Notifier(audience, None, LINK, opened.warnings.append) as each:
            yield each

    opened.warnings = []
    return opened


@pytest.mark.parametrize(
    ("url", "path"),
    [
        (f"https://discord.com/api/webhooks/123456/{TOKEN}", f"/123456/{TOKEN}"),
        (f"https://ptb.discord.com/api/v10/webhooks/123456/{TOKEN}?thread_id=77", f"/123456/{TOKEN}?thread_id=77"),
        (f"https://hooks.slack.com/services/T01/B02/{TOKEN}", f"/T01/B02/{TOKEN}"),
    ],
)
def test_a_pasted_webhook_gets_a_message_that_fits_and_mentions_no_one(notifier, monkeypatch, url, path):
    requests = []
    with serving(lambda path, body: (200, requests.append((path, json.loads(body))) or b"ok")) as port:
        monkeypatch.setattr(NotifyDiscord, "notify_url", f"http://127.0.0.1:{port}")
        monkeypatch.setattr(NotifySlack, "webhook_url", f"http://127.0.0.1:{port}")
        with notifier(url) as sender:
            sender.send("stage_failed", f"{url} {HOSTILE}", "ingest")
    ((reached, payload),) = requests
    (card,) = payload.get("embeds") or payload.get("attachments") or [payload]
    text = card.get("content") or card.get("description") or card["text"]
    assert (reached, notifier.warnings) == (path, [])
    assert len(text) <= 2000
    assert "ingest: " in text
    assert text.endswith(LINK)
    assert not [each for each in ("@everyone", "<@", "<!", "<#", "](", "s3cret", TOKEN) if each in text]


@pytest.mark.parametrize(
    "address",
    [
        "/hook?token=a%2Bb%2525%3D&api-version=2016-06-01",
        "/a//b,c/?tag=1&tag=2;3&flag&Sig=x+y",
        "/?format=xml&method=GET&user=me&port=1&:title=",
    ],
)
def test_any_other_webhook_is_called_at_its_whole_address(notifier, address):
    requests, headers = [], []
    with (
        serving(lambda path, body: (200, requests.append((path, json.loads(body)["title"]))), headers) as port,
        notifier(f"http://me:pass@127.0.0.1:{port}{address}#top") as sender,
    ):
        sender.send("finished", "Done.")
    assert requests == [(address, "lmloom loom: finished")]
    assert headers[0]["Authorization"] == "Basic bWU6cGFzcw=="


def test_an_e_mail_holds_markup_as_text(notifier):
    mails = []

    class Smtp(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220 ready\r\n")
            for line in self.rfile:
                if line.upper().startswith(b"DATA"):
                    self.wfile.write(b"354 go on\r\n")
                    mails.append(email.message_from_bytes(b"".join(iter(self.rfile.readline, b".\r\n"))))
                self.wfile.write(b"250 ok\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Smtp) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with notifier(f"mailto://127.0.0.1:{server.server_address[1]}?from=a@a.invalid&to=b@b.invalid") as sender:
            sender.send("finished", "<b>bold</b>")
    assert (mails[0]["Subject"], mails[0].get_content_type()) == ("lmloom loom: finished", "text/plain")
    assert mails[0].get_payload(decode=True).decode().replace("\u200b", "").split() == ["<b>bold</b>", LINK]


def test_a_message_is_sent_again_and_a_dead_service_is_a_warning_without_its_token(notifier, webhook):
    webhook.failures = [500, 429]
    with notifier(f"nonsense-token json://127.0.0.1:{free_port()}/token {webhook.url}") as sender:
        sender.send("finished", "Done.")
        sender.send("promoted", "Version 1.")
    assert webhook.titles() == ["finished", "promoted"]
    assert "URL 1 is not a URL that Apprise knows" in notifier.warnings[0]
    assert "`promoted` could not be delivered" in notifier.warnings[2]
    assert "token" not in "".join(notifier.warnings)


def test_a_service_that_hangs_holds_up_neither_the_run_nor_another_service(notifier, webhook, monkeypatch):
    monkeypatch.setattr(notify, "_FLUSH_SECONDS", 0)
    release = threading.Event()
    with serving(lambda path, body: (200, release.wait())) as port:
        with notifier(f"json://127.0.0.1:{port}?rto=600 {webhook.url}") as sender:
            sender.send("finished", "Done.")
            wait_until(webhook.titles)
        assert "slow or down" in notifier.warnings[0]
        release.set()


def test_a_stage_chooses_its_own_events_and_the_heartbeat_has_its_own_url(notifier, webhook, monkeypatch):
    monkeypatch.setenv("LMLOOM_HEARTBEAT", webhook.url)
    with notifier(webhook.url, {"train": StageSettings(notify=["stage_finished"])}, events=["stage_failed"]) as sender:
        for stage in ("ingest", "train"):
            for notice in ("stage_finished", "stage_failed"):
                sender.send(notice, notice, stage)
        sender.heartbeat()
    assert [each["message"].split("\n")[0] for each in webhook.messages] == [
        "ingest: stage_failed",
        "train: stage_finished",
    ]
    assert webhook.heartbeats == 1


@pytest.mark.parametrize(("typo", "variable"), [("trian: {}", "MINE"), ("]", "LMLOOM_NOTIFY")])
def test_params_with_a_mistake_still_say_whom_to_tell(project, typo, variable):
    path = project.set({"notify.urls_env": "MINE"}).root / "params.yaml"
    path.write_text(path.read_text() + typo)
    assert Audience.at(project.root).notify.urls_env == variable
