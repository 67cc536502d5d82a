"""Times the review page in Chromium, with a folder's images in one group: review_page.py FOLDER."""

import shutil
import sys
import tempfile
import threading
import time

import numpy as np
from playwright.sync_api import Page, sync_playwright
from torch import nn

import ucl_fast as uf
from ucl_fast.review.server import Server
from ucl_fast.review.session import ReviewSession

# The page's speed does not depend on the features, so these are the cheapest.
BACKBONE = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
# The page itself reports when it is done. Playwright's own waits poll, at 20, 70, 170, 270 and
# 770 ms, and so would round each time up to the next of those.
WAIT_UNTIL_DRAWN = """async () => {
  const isIdle = () => document.body.getAttribute("aria-busy") === "false";
  await new Promise((resolve) => {
    if (isIdle()) return resolve();
    const observer = new MutationObserver(() => isIdle() && (observer.disconnect(), resolve()));
    observer.observe(document.body, { attributes: true });
  });
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
}"""
WAIT_FOR_IMAGES = """async () => {
  const loading = [...document.querySelectorAll("#grid img[src]")].filter((i) => !i.complete);
  if (!loading.length) return;
  await Promise.allSettled(loading.map((image) => image.decode()));
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
}"""
SCROLL = """async (pixels) => {
  const grid = document.querySelector("#grid"), gaps = [], work = [];
  let last = await new Promise(requestAnimationFrame), began;
  const before = () => (began = performance.now());
  const after = () => work.push(performance.now() - began);
  addEventListener("scroll", before, true);
  grid.addEventListener("scroll", after);
  grid.scrollTop = 0;
  for (let frame = 0; frame < 300; frame++) {
    grid.scrollTop += pixels || grid.scrollHeight / 300;
    const now = await new Promise(requestAnimationFrame);
    gaps.push(now - last);
    last = now;
  }
  grid.removeEventListener("scroll", after);
  return [gaps, work, grid.querySelectorAll(".tile").length];
}"""


class CheapWorkspace(uf.Workspace):
    """Loads its learner with `BACKBONE`, which cannot be saved by name."""

    def load(self) -> uf.Learner:
        return uf.Learner.load(self.folder, backbone=BACKBONE)


def make_one_group(workspace: CheapWorkspace, images: str) -> None:
    """Discovers in the images, and starts a draft that moves all of them to one group."""
    known = np.random.default_rng(0).integers(0, 256, (400, 32, 32, 3), dtype=np.uint8)
    workspace.learn(
        known, np.arange(400) % 2, backbone=BACKBONE, method="prototypes", image_size=32
    )
    workspace.discover(images)
    session, request = ReviewSession(workspace), {"action": "group", "name": "all"}
    for key, bucket in dict(session.state.view.buckets).items():
        if bucket.kind != "known" and session.state.view.count_rows(key):
            step = session.take_step(session.state.revision, request | {"bucket": key})
            request = {"action": "move", "to": step.edits[0][1]}


def wait_until_shown(page: Page) -> None:
    page.evaluate(WAIT_UNTIL_DRAWN)
    page.evaluate(WAIT_FOR_IMAGES)


def time_keys(page: Page, what: str, *keys: str) -> None:
    """Prints the time from the first key, or with none from a reload, until the page shows it."""
    start = time.perf_counter()
    for key in keys:
        page.keyboard.press(key)
    if not keys:
        page.reload()
    page.evaluate(WAIT_UNTIL_DRAWN)
    drawn = time.perf_counter() - start
    page.evaluate(WAIT_FOR_IMAGES)
    print(f"{what}: {drawn:.2f} s; {time.perf_counter() - start:.2f} s with the tiles' images")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        make_one_group(workspace := CheapWorkspace(folder), sys.argv[1])
        threading.Thread(target=(server := Server(workspace)).run, daemon=True).start()
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu"]
        )
        page = browser.new_page(viewport={"width": 1360, "height": 780})
        page.goto(server.url)
        wait_until_shown(page)
        print(page.inner_text("#about"), "Chromium", browser.version)
        time_keys(page, "Open")
        page.uncheck("#stack")
        page.focus("#grid")
        for what, pixels in (("Scroll 20 pixels a frame", 20), ("Scroll through all", 0)):
            gaps, work, tiles = page.evaluate(SCROLL, pixels)
            print(
                f"{what}: median frame {np.median(gaps):.1f} ms, 95th percentile "
                f"{np.percentile(gaps, 95):.1f}; median script {np.median(work):.1f}; {tiles} tiles"
            )
        time_keys(page, "Select all", "Control+a")
        time_keys(page, "Junk all", "j")
        time_keys(page, "Undo", "Control+z")
        page.click(".bucket")
        wait_until_shown(page)
        time_keys(page, "Remove one", "Space", "r")


if __name__ == "__main__":
    main()
