"""Drives the review page in a real browser."""

import contextlib
import os
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright
from reviewing import make_week
from werkzeug.serving import make_server

import ucl_fast as uf
from ucl_fast.review.server import make_app
from ucl_fast.review.session import Desk

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (path := next(filter(None, map(shutil.which, BROWSERS)), None)):
        end = pytest.fail if os.environ.get("UCL_FAST_NEEDS_BROWSER") else pytest.skip
        end(f"none of {', '.join(BROWSERS)} is on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    return make_week(tmp_path_factory.mktemp("week") / "model").folder


@pytest.fixture
def workspace(week, tmp_path):
    return uf.Workspace(shutil.copytree(week, tmp_path / "model"))


@contextlib.contextmanager
def served(workspace):
    server = make_server("127.0.0.1", 0, make_app(Desk(workspace), "secret"), threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.02]).start()
    try:
        yield f"http://127.0.0.1:{server.port}/secret/"
    finally:
        server.shutdown()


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


def opened(context, url):
    page = context.new_page()
    page.goto(url)
    idle(page)
    return page


@pytest.fixture
def page(context, url):
    return opened(context, url)


def idle(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    idle(page)


def answer(page, key, field, text):
    page.keyboard.press(key)
    expect(page.locator(field)).to_be_focused()
    page.keyboard.type(text)
    press(page, "Enter")


def tile(page, index):
    return page.locator(f"#tile-{index}")


def selected(page):
    script = "tiles => tiles.map(tile => Number(tile.dataset.index))"
    return sorted(page.locator("#grid [aria-selected=true]").evaluate_all(script))


def entry(page, key):
    return page.locator(f".place[data-drop={key}]")


def drag(page, start, end):
    start.hover()
    page.mouse.down()
    box = end.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=3)
    page.mouse.up()
    idle(page)


def columns(page):
    script = "tiles => new Set(tiles.map(tile => tile.getBoundingClientRect().x)).size"
    return page.locator("#grid .tile").evaluate_all(script)
