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
from ucl_fast.review.session import Desk

# The page's speed does not depend on the features, so these are the cheapest.
BACKBONE = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
IDLE = "body[aria-busy=false]"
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


class Folder(uf.Workspace):
    def load(self) -> uf.Learner:
        return uf.Learner.load(self.folder, backbone=BACKBONE)


def one_group(workspace: Folder, images: str) -> None:
    known = np.random.default_rng(0).integers(0, 256, (400, 32, 32, 3), dtype=np.uint8)
    workspace.learn(
        known, np.arange(400) % 2, backbone=BACKBONE, method="prototypes", image_size=32
    )
    workspace.discover(images)
    desk, asked = Desk(workspace), {"action": "group", "name": "all"}
    for key, place in dict(desk.view.board.places).items():
        if place.kind != "known" and desk.view.board.count(key):
            step = desk.step(desk.view.revision, asked | {"place": key})
            asked = {"action": "move", "to": step.edits[0][1]}


def timed(page: Page, what: str, *keys: str) -> None:
    start = time.perf_counter()
    for key in keys:
        page.keyboard.press(key)
    if not keys:
        page.reload()
    page.wait_for_selector(IDLE)
    print(f"{what}: {time.perf_counter() - start:.2f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        one_group(workspace := Folder(folder), sys.argv[1])
        threading.Thread(target=(server := Server(workspace)).run, daemon=True).start()
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu"]
        )
        page = browser.new_page(viewport={"width": 1360, "height": 780})
        page.goto(server.url)
        page.wait_for_selector(IDLE)
        print(page.inner_text("#about"), "Chromium", browser.version)
        timed(page, "Open")
        page.uncheck("#stack")
        page.focus("#grid")
        for what, pixels in (("Scroll 20 pixels a frame", 20), ("Scroll through all", 0)):
            gaps, work, tiles = page.evaluate(SCROLL, pixels)
            print(
                f"{what}: median frame {np.median(gaps):.1f} ms, 95th percentile "
                f"{np.percentile(gaps, 95):.1f}; median script {np.median(work):.1f}; {tiles} tiles"
            )
        timed(page, "Select all", "Control+a")
        timed(page, "Junk all", "j")
        timed(page, "Undo", "Control+z")
        page.click(".place")
        page.wait_for_selector(IDLE)
        timed(page, "Remove one", "Space", "r")


if __name__ == "__main__":
    main()
