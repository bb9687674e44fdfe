"""A real Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

# The limit only keeps a failure from hanging, so a busy machine must not reach it.
expect.set_options(timeout=60_000)
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_QUIET)


@pytest.fixture
def page(browser):
    """It fails its test if anything is refused by the page's own policy, or fetched elsewhere."""
    with browser.new_context(viewport={"width": 1160, "height": 640}) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(90_000)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or faults.append(sent.url))
        yield page
    assert faults == []
