"""Drives the review page in a real browser."""

import contextlib
import threading

from playwright.sync_api import expect
from werkzeug.serving import make_server

from ucl_fast.review.server import make_app
from ucl_fast.review.session import ReviewSession

expect.set_options(timeout=30_000)


@contextlib.contextmanager
def served(workspace):
    server = make_server(
        "127.0.0.1", 0, make_app(ReviewSession(workspace), "secret"), threaded=True
    )
    threading.Thread(target=server.serve_forever, args=[0.02]).start()
    try:
        yield f"http://127.0.0.1:{server.port}/secret/"
    finally:
        server.shutdown()


def opened(context, url):
    page = context.new_page()
    page.goto(url)
    idle(page)
    return page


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
    return page.locator(f".bucket[data-drop={key}]")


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
