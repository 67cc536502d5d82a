"""The review page's web server, for one person on this machine."""

import logging
import re
import secrets
import socket
import threading
from pathlib import Path
from typing import Any

from ucl_fast.review import answers
from ucl_fast.review.session import Desk, Outdated
from ucl_fast.review.thumbnails import LARGE, SMALL
from ucl_fast.workspace.workspace import Workspace

try:
    import flask
    import waitress
    from werkzeug.exceptions import HTTPException
except ImportError:
    raise ImportError(
        "the review page needs Flask and waitress: pip install 'ucl-fast[review]'"
    ) from None

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_TYPES |= {".svg": "image/svg+xml"}
_LONGEST_REQUEST = 64 << 20  # about 3 million row ids
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Server:
    """Listens on loopback from when it is made; `run` answers until the process is stopped.

    Args:
        port: 0 takes a free one.
    """

    def __init__(self, workspace: Workspace, port: int = 0) -> None:
        token = secrets.token_urlsafe(24)
        self._desk = Desk(workspace)
        app = make_app(self._desk, token)
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise OSError(f"cannot listen on port {port}: {error.strerror}") from None
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/"
        self._server = waitress.create_server(
            app, sockets=[listener], threads=6, max_request_body_size=_LONGEST_REQUEST
        )

    def run(self) -> None:
        # A screen of thumbnails always queues, which waitress would warn of each time.
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        # On a thread, since waitress's loop would swallow an error that a signal's handler raises.
        loop = threading.Thread(target=self._server.run, daemon=True)
        loop.start()
        try:
            loop.join()
        finally:
            self._desk.wait()


def make_app(desk: Desk, token: str) -> flask.Flask:
    """The token leads every path. A cookie would also go to this machine's other ports."""
    app = flask.Flask(__name__, static_folder=None)
    app.register_blueprint(_routes(desk), url_prefix=f"/{token}")

    @app.before_request
    def check() -> None:
        request = flask.request
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        if not re.fullmatch(r"(127\.0\.0\.1|localhost)(:\d+)?", host):  # any port, for tunnels
            flask.abort(403, "the Host is not this machine")
        if origin != f"http://{host}" and (origin or request.method not in ("GET", "HEAD")):
            flask.abort(403, "the request's Origin is not this page")
        given = request.path.removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(given.encode(errors="replace"), token.encode()):
            flask.abort(403, "the token is wrong; open the address that ucl-fast review printed")

    @app.after_request
    def guard(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(Exception)
    def explain(error: Exception) -> tuple[dict[str, Any], int]:
        if isinstance(error, HTTPException):
            return {"error": error.description}, error.code or 500
        if isinstance(error, Outdated):
            return {"error": "another tab or program changed this review first"}, 409
        if isinstance(error, ValueError | OSError | FloatingPointError):
            return {"error": str(error)}, 503 if isinstance(error, OSError) else 400
        app.logger.error("the review page failed", exc_info=error)
        return {"error": f"{type(error).__name__}: {error}"}, 500

    return app


def _routes(desk: Desk) -> flask.Blueprint:
    routes, title = flask.Blueprint("review", __name__), desk.folder.resolve().name
    files = {path.name: path for path in _STATIC.iterdir() if path.suffix in _TYPES}

    def known(row: int) -> int:
        if row not in desk.view.board.homes.known:
            flask.abort(404, "the learner knows no such image")
        return row

    @routes.get("/")
    @routes.get("/static/<name>")
    def static(name: str = "index.html") -> flask.Response:
        if name not in files:
            flask.abort(404)
        return flask.Response(files[name].read_bytes(), mimetype=_TYPES[files[name].suffix])

    @routes.get("/images/<int:row>")
    def image(row: int) -> flask.Response:
        side = LARGE if "large" in flask.request.args else SMALL
        picture = desk.view.thumbnails.of(known(row), side)
        cache = {} if picture.problem else {"Cache-Control": "private, max-age=3600"}
        return flask.Response(picture.content, mimetype=picture.mimetype, headers=cache)

    @routes.get("/api/overview")
    def overview() -> dict[str, Any]:
        return answers.overview(desk.refreshed(), title)

    @routes.get("/api/places/<key>")
    def place(key: str) -> dict[str, Any]:
        if key not in (view := desk.view).board.places:
            flask.abort(404, "that group is gone")
        return answers.rows_at(view, key)

    @routes.get("/api/rows/<int:row>")
    def about(row: int) -> dict[str, Any]:
        return answers.about(desk.view, known(row))

    @routes.get("/api/taken")
    def taken() -> dict[str, Any]:
        return answers.shares(view := desk.view, desk.taken(view))

    @routes.post("/api/<any(step, undo, redo, apply, take_back, take_again, regroup):verb>")
    def change(verb: str) -> dict[str, Any]:
        if not isinstance(asked := flask.request.get_json(), dict):
            raise ValueError("the request is not a JSON object")
        revision = asked.get("revision")
        if verb in ("apply", "take_back", "take_again"):
            what = getattr(desk, verb)(revision)
        elif verb == "regroup":
            what = desk.regroup(revision, asked)
        elif verb == "step":
            what = desk.step(revision, asked).what
        else:
            what = (desk.undo(revision) if verb == "undo" else desk.redo(revision)).what
        return {"what": what, "overview": answers.overview(desk.view, title)}

    return routes
