"""The command that serves the review page."""

import webbrowser
from typing import Annotated

from typer import Option

from ucl_fast.cli.learner_folder import OwnDetector, open_workspace
from ucl_fast.cli.options import Device, Folder


def review(
    folder: Folder,
    port: Annotated[
        int, Option(min=0, max=65535, help="On 127.0.0.1.", show_default="a free one")
    ] = 0,
    open_browser: Annotated[bool, Option("--open", help="Open it in your browser.")] = False,
    device: Device = None,
    detector: OwnDetector = None,
) -> None:
    """Serve a page to name, correct and accept what the last `discover` found."""
    from ucl_fast.review.server import Server

    server = Server(open_workspace(folder, device, detector), port)
    print(f"Review page: {server.url}\nEach step is saved. Ctrl-C stops the server.", flush=True)
    if open_browser and not webbrowser.open(server.url):
        print("No browser was found; open that address yourself.", flush=True)
    try:
        server.run()
    except BaseException as stop:
        stop.add_note("the draft is saved; run the command again to go on")
        raise
