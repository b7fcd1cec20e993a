"""The report, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests import samples
from tests.servers import unavailable

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process")]
HOSTILE = "</pre><script>document.title='x'</script><img src=x onerror=alert(1)>{{7*7}}&amp;" + "Z" * 200
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page():
    if not (chromium := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)):
        unavailable("Chromium is not installed. Put it on PATH, for instance with `apt install chromium`.")
    with sync_playwright() as playwright:
        arguments = [*QUIET, "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=chromium, args=arguments)
        yield browser.new_page()
        browser.close()


def test_the_page_shows_the_run_wide_and_narrow_and_record_text_stays_text(project, page):
    samples.write_jsonl(project.root / "odd.jsonl", [{"_id": "<i>id</i>", "text": HOSTILE}])
    project.set({"sources.odd": {"path": "odd.jsonl", "evaluate_only": True}, "split.test": 0.35})
    project.set({"train.max_steps": 3, "publish.ignore_sources": ["odd"]}).stages()
    verdict = project.set({"train.max_steps": 12}).stages().metrics("publish")
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto((project.artifacts / "report.html").as_uri())

    assert page.locator("body > :first-child h1").inner_text() == "loom, version 2: promoted"
    assert page.locator("#verdict").inner_text().count(verdict["reason"]) == 1
    assert f"Why: {verdict['reason']}." in page.locator("#verdict").inner_text()
    assert verdict["gate"]["reason"] in page.locator("#gate").text_content()
    scores = project.metrics("evaluate")
    notes = [each["sources"]["notes"]["bits_per_byte"] for each in (scores, scores["base"], verdict["production"])]
    assert page.locator("#sources tr", has_text="notes").locator("td").all_inner_texts()[1:4] == [
        f"{each:.4f}" for each in notes
    ]
    assert page.locator("#samples article").count() == 3
    assert page.locator("#worst pre").first.text_content() == HOSTILE
    assert "<i>id</i>" in page.locator("#worst").inner_text()
    assert (page.title(), page.locator("script, i").count()) == ("loom, version 2", 0)
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
    page.get_by_text("All params").click()
    assert '"max_steps": 12' in page.locator("#lineage pre").inner_text()
    for width in (1400, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("#verdict").bounding_box()["height"] < 800
    assert ([url for url in requests if not url.startswith("data:")], complaints) == ([page.url], [])

    stored = project.root / "registry/loom/versions/2/report.html"
    page.goto(stored.as_uri())
    assert (page.locator("#worst article").count(), page.locator("#worst pre, #samples pre").count()) == (10, 0)
    assert not [word for word in ("ZZZZ", "weaver", "apprentice", "&lt;i&gt;") if word in stored.read_text()]

    project.set(
        {"publish.report_text": True, "train.samples.prompts": ["<b>The</b>"], "train.learning_rate": 5}
    ).stages()
    page.goto((project.root / "registry/loom/versions/3/report.html").as_uri())
    assert "not promoted" in page.locator("h1").inner_text()
    assert page.locator("#samples pre").first.text_content() == "<b>The</b>"
    assert page.locator("#worst pre").count() == 10
