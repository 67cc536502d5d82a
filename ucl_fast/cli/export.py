"""The command that writes a learner as one file to deploy."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ucl_fast as uf
from ucl_fast.cli.learner_folder import OwnDetector, open_workspace
from ucl_fast.cli.options import Accept, Folder, open_images


def export(
    folder: Folder,
    out: Annotated[Path, Argument(help="The .onnx file, or the .pt2 file for torch, to write.")],
    accept: Accept = 0.95,
    floats: Annotated[
        bool, Option("--floats", help="Take float32 (n, c, h, w) in [0, 1], scaled and cropped.")
    ] = False,
    check: Annotated[
        Path | None, Option(metavar="IMAGES", help="Also compare the file's decisions on these.")
    ] = None,
    detector: OwnDetector = None,
) -> None:
    """Write the learner as one file that gives labels, scores and is_novel without ucl-fast."""
    learner = open_workspace(folder, "cpu", detector).load()
    inputs = check and open_images(check, False, None)
    done = uf.export(learner, out, inputs=inputs, accept=accept, floats=floats)
    given = done.metadata["input"]
    print(f"Wrote {out} ({out.expanduser().stat().st_size / 1e6:.1f} MB)")
    print(f"It takes {given['dtype']} ({', '.join(map(str, given['shape']))}).")
    print(*done.metadata["preprocessing"]["steps"])
    but = f", but for {done.n_borderline} within rounding of a boundary" * bool(done.n_borderline)
    print(f"It decides as the learner does on {done.n_checked} rows{but}.")
