"""The viewer page in Chromium. Playwright runs in a subprocess, since it keeps an event loop running."""

import json
import os
import shutil
import textwrap

import pytest

import shadowcap
from tests.support.fakes import create_store

MARKUP = "</script><img src=x onerror=\"document.title='broken'\">"
APP = """
import shadowcap
from tests.support.fakes import create_store
shop = create_store()
@shadowcap.entry
def job(key):
    return shop.put(key if key != "b" else "changed")
"""
BROWSER = """
import json, sys
from playwright.sync_api import expect, sync_playwright
expect.set_options(timeout=60_000)
with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=sys.argv[1]).new_page(offline=True)
    errors = []
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: request.url == sys.argv[2] or errors.append(request.url))
    page.goto(sys.argv[2])
    runs, calls, detail = page.locator("#runs .row"), page.locator("#calls .row"), page.locator("#detail")
{}
    assert not errors, errors
"""


@pytest.fixture
def run_in_browser(run_python, tmp_path):
    if (chromium := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium: apt-get install chromium")
    return lambda steps: run_python(
        BROWSER.format(textwrap.indent(textwrap.dedent(steps), "    ")),
        chromium,
        (tmp_path / "page.html").as_uri(),
    )


def test_page_shows_runs_payloads_and_a_report_and_escapes_markup(
    path, run_cli, run_in_browser, tmp_path, monkeypatch
):
    shop = create_store()
    job = shadowcap.entry("job")(lambda key: shop.put(key))
    with shadowcap.record(path):
        job("a\u202e"), job("b"), job(MARKUP), job(2**70 + 1)
    (tmp_path / "view_app.py").write_text(APP)
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    report = tmp_path / "verify.jsonl"
    assert (
        run_cli("verify", path, "--app", "view_app", "--app-dir", tmp_path, "-j", 1, "--jsonl", report)[0]
        == 1
    )
    assert run_cli("view", path, "-o", tmp_path / "page.html", "--report", report)[0] == 0
    run_in_browser(f"""
        expect(runs).to_have_count(4)
        expect(page.locator("#heading")).to_contain_text("matching exact")
        expect(detail).to_contain_text(r'"a\\u202e"')
        page.fill("#search", "ONERROR")
        expect(runs).to_have_count(1)
        calls.nth(1).click()
        expect(detail).to_contain_text({json.dumps(MARKUP)!r})
        assert page.locator("img").count() == 0 and page.title() != "broken"
        page.fill("#search", "")
        runs.nth(3).click()
        expect(detail).to_contain_text("{2**70 + 1}")
        page.check("#problems-only")
        expect(runs).to_have_count(1)
        expect(page.locator("#heading")).to_contain_text("matching failed")
        expect(detail).to_contain_text("store.put was not recorded with these arguments")
        page.click("#overview")
        expect(detail).to_contain_text("verify: failed")
    """)


def test_page_is_usable_with_100_000_calls(path, run_cli, run_in_browser, tmp_path):
    shop = create_store()
    with shadowcap.record(path):
        for number in range(100_000):
            shop.put(f"key {number}.")
    assert run_cli("view", path, "-o", tmp_path / "page.html")[0] == 0
    run_in_browser("""
        expect(page.locator("#totals")).to_contain_text("100,000 calls")
        page.evaluate("document.getElementById('calls').scrollTop = 1e9")
        expect(calls.last).to_contain_text("key 99999.")
        assert calls.count() < 100
        page.fill("#search", "key 4321.")
        expect(calls).to_have_count(2)
    """)
