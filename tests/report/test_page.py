import os
import shutil
from pathlib import Path

import pytest

from tests import tiny

MARKUP = "</pre></title><script>document.title = 'ran'</script><img src=x>$\\frac$ {{ 7 * 7 }}"
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BROWSER, reason="needs Chromium on the PATH")]


@pytest.fixture
def open_report(codetune):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=BROWSER, args=QUIET, chromium_sandbox=os.geteuid() != 0
        )
        page, events = browser.new_page(offline=True), []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))

        def visit(folder):
            codetune("inspect", folder, "--html", "report.html").ok()
            events.clear()
            page.goto(Path("report.html").absolute().as_uri())
            assert events == [page.url]
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            return page

        yield visit
        browser.close()


def test_a_folders_page_adds_up_and_keeps_code_as_text(prepare, open_report):
    records = [
        {"content": f"s = '''{MARKUP}'''", "repo": MARKUP, "license": "MIT"},
        tiny.program(1),
        tiny.program(1),
    ]
    folder = prepare(records, "--spy")
    page = open_report(folder)
    assert page.title() == "out · codetune"
    assert page.locator("script, img").count() == 0
    assert page.locator("pre").all_text_contents() == [text + tiny.EOS for text in folder.texts()]
    assert page.locator("pre span").count() == folder.manifest["splits"]["train"]["tokens"]
    cells = (
        page.locator("section", has_text="Tokens by repository")
        .locator("tr", has_text="<script>")
        .locator("td")
    )
    assert cells.nth(1).text_content() == str(len(folder.ids(folder.kept[0])))
    assert all(
        page.get_by_text(words).first.is_visible() for words in ("dropped: duplicate", "SPy saved", "MIT")
    )
    assert page.locator("svg").bounding_box()["height"] > 100


def test_a_run_has_its_curves_also_while_it_is_unfinished(shards, learn, open_report):
    run = learn(shards, steps=6, log_every="1").parent
    page = open_report(run)
    assert page.locator("section:has(svg) h2").all_text_contents() == [
        "Loss",
        "Validation",
        "Learning rate",
        "Speed",
    ]
    assert page.locator("dd").all_text_contents()[:2] == ["finished", "6 of 6"]
    Path("started").mkdir()
    lines = (run / "metrics.jsonl").read_text().splitlines()
    Path("started/metrics.jsonl").write_text("\n".join(lines[:4])[:-9])
    assert open_report("started").locator("dd").all_text_contents()[:2] == ["unfinished", "2"]
