"""Provides a learner's folder under review, a client of its server, and a browser on its page."""

import os
import shutil

import pytest
from browsing import opened, served
from playwright.sync_api import sync_playwright
from reviewing import Tab, make_week

import ucl_fast as uf

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    return make_week(tmp_path_factory.mktemp("week") / "model").folder


@pytest.fixture
def workspace(week, tmp_path):
    return uf.Workspace(shutil.copytree(week, tmp_path / "model"))


@pytest.fixture
def tab(workspace):
    return Tab(workspace)


@pytest.fixture(scope="module")
def browser():
    if not (path := next(filter(None, map(shutil.which, BROWSERS)), None)):
        end = pytest.fail if os.environ.get("UCL_FAST_NEEDS_BROWSER") else pytest.skip
        end(f"none of {', '.join(BROWSERS)} is on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture
def url(workspace):
    with served(workspace) as address:
        yield address


@pytest.fixture
def context(browser):
    """Fails on an error in a script, a breach of the page's policy, or a request to elsewhere."""
    context, wrong = browser.new_context(viewport={"width": 1280, "height": 800}), []
    context.on("weberror", lambda event: wrong.append(event.error))
    context.on("console", lambda m: "Failed to load" in m.text or wrong.append(m.text))
    context.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or wrong.append(r.url))
    yield context
    context.close()
    assert wrong == []


@pytest.fixture
def page(context, url):
    return opened(context, url)
