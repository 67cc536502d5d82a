"""A row's picture comes from its file, from its stored pixels, or is a placeholder."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import task
from PIL import Image
from reviewing import Tab

import ucl_fast as uf
from ucl_fast.data.images.resize import Framing
from ucl_fast.learner.access import snapshot_of
from ucl_fast.review.session import ReviewSession
from ucl_fast.review.thumbnails import Thumbnails


def test_images_come_from_files_or_else_from_stored_pixels(shapes, tmp_path):
    workspace, batch = uf.Workspace(tmp_path / "model"), tmp_path / "batch"
    settings = {"backbone": "resnet32", "method": "refine", "epochs": 1, "memory": 8}
    known = task(shapes, [0, 1])
    workspace.learn(*known, **settings, holdout=0.25, image_size=8)
    batch.mkdir()
    for number, image in enumerate(task(shapes, [4])[0]):
        Image.fromarray(image).resize((640, 320)).save(batch / f"<b>{number}.png")
    with pytest.warns(UserWarning, match="set the threshold"):
        found = workspace.discover(batch)[1]
    tab, (first, second, third) = Tab(workspace), found.rows[:3].tolist()

    def picture(path):
        return Image.open(io.BytesIO(tab.get(f"images/{path}").data))

    assert picture(first).size == (256, 128) and picture(f"{first}?large").size == (640, 320)
    exemplar = np.asarray(picture(tab.rows("known-0")[0]))
    assert (known[0] == exemplar).all((1, 2, 3)).any()
    assert b"no image" in b"".join(tab.get(f"images/{row}").data for row in tab.rows("known-0"))
    assert "exemplars only" in tab.send("step", action="move", bucket="known-0", to="junk").text
    Path(found.paths[second]).unlink()
    Path(found.paths[third]).write_text("no picture")
    for row, problem in ((second, "missing"), (third, "unreadable")):
        assert problem in tab.get(f"api/rows/{row}").json["problem"] and picture(row).size == (8, 8)


def test_a_missing_file_without_stored_pixels_is_a_placeholder(workspace):
    review = ReviewSession(workspace).state
    # A learner with a frozen backbone has a framing, but keeps no pixels.
    state = replace(snapshot_of(review.learner).state, framing=Framing(3, 8, 8))
    tile = Thumbnails(state, review.found, {1: str(workspace.folder / "<b>.png")}).render(1, 256)
    assert b">missing<" in tile.content and b">&lt;b&gt;.png<" in tile.content
