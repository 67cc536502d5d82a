"""Serves the review page over HTTP, to one person on this machine."""

import logging
import re
import secrets
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ucl_fast.review import responses
from ucl_fast.review.session import OutdatedRevision, ReviewSession
from ucl_fast.review.thumbnails import LARGE_SIDE, SMALL_SIDE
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
_MIME_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_MAX_REQUEST_BYTES = 64 << 20  # this fits about 3 million row ids
_SECURITY_HEADERS = {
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
    """Listens on 127.0.0.1 from the moment that it is made.

    Args:
        workspace: The folder to review. It must hold a learner and a discovery.
        port: The port to listen on. With 0, a free one is chosen.

    Attributes:
        url: The page's address. It holds a token that is new each time, and acts as a password.
    """

    def __init__(self, workspace: Workspace, port: int = 0) -> None:
        token = secrets.token_urlsafe(24)
        self._session = ReviewSession(workspace)
        app = make_app(self._session, token)
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise OSError(f"cannot listen on port {port}: {error.strerror}") from None
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/"
        self._server = waitress.create_server(
            app, sockets=[listener], threads=6, max_request_body_size=_MAX_REQUEST_BYTES
        )

    def run(self) -> None:
        # A screen of thumbnails always queues, which waitress would warn of each time.
        """Answers requests until it is interrupted, and then lets a change under way finish."""
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        # The loop gets its own thread, since it would swallow an error from a signal's handler.
        loop = threading.Thread(target=self._server.run, daemon=True)
        loop.start()
        try:
            loop.join()
        finally:
            self._session.wait_until_idle()


def make_app(session: ReviewSession, token: str) -> flask.Flask:
    """Returns the application, which refuses a wrong token, `Host` or `Origin`.

    The token starts every path. A cookie would also be sent to this machine's other ports.
    """
    app = flask.Flask(__name__, static_folder=None)
    app.register_blueprint(_make_routes(session), url_prefix=f"/{token}")

    @app.before_request
    def check_caller() -> None:
        request = flask.request
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        # Any port is allowed, since an SSH tunnel may change it.
        if not re.fullmatch(r"(127\.0\.0\.1|localhost)(:\d+)?", host):
            flask.abort(403, "the Host is not this machine")
        if origin != f"http://{host}" and (origin or request.method not in ("GET", "HEAD")):
            flask.abort(403, "the request's Origin is not this page")
        claimed = request.path.removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(claimed.encode(errors="replace"), token.encode()):
            flask.abort(403, "the token is wrong; open the address that ucl-fast review printed")

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(_SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(Exception)
    def report_error(error: Exception) -> tuple[dict[str, Any], int]:
        if isinstance(error, HTTPException):
            return {"error": error.description}, error.code or 500
        if isinstance(error, OutdatedRevision):
            return {"error": "another tab or program changed this review first"}, 409
        if isinstance(error, ValueError | OSError | FloatingPointError):
            return {"error": str(error)}, 503 if isinstance(error, OSError) else 400
        app.logger.error("the review page failed", exc_info=error)
        return {"error": f"{type(error).__name__}: {error}"}, 500

    return app


def _make_routes(session: ReviewSession) -> flask.Blueprint:
    """Returns the routes. An image is asked for by its row id, and never by a path."""
    routes, title = flask.Blueprint("review", __name__), session.folder.resolve().name
    files = {path.name: path for path in _STATIC.iterdir() if path.suffix in _MIME_TYPES}

    def check_row(row: int) -> int:
        if row not in session.state.view.initial.row_ids:
            flask.abort(404, "the learner knows no such image")
        return row

    @routes.get("/")
    @routes.get("/static/<name>")
    def get_static(name: str = "index.html") -> flask.Response:
        if name not in files:
            flask.abort(404)
        return flask.Response(files[name].read_bytes(), mimetype=_MIME_TYPES[files[name].suffix])

    @routes.get("/images/<int:row>")
    def get_image(row: int) -> flask.Response:
        side = LARGE_SIDE if "large" in flask.request.args else SMALL_SIDE
        picture = session.state.thumbnails.render(check_row(row), side)
        cache = {} if picture.problem else {"Cache-Control": "private, max-age=3600"}
        return flask.Response(picture.content, mimetype=picture.mimetype, headers=cache)

    @routes.get("/api/overview")
    def get_overview() -> dict[str, Any]:
        return responses.describe_review(session.refresh(), title)

    @routes.get("/api/buckets/<key>")
    def get_bucket(key: str) -> dict[str, Any]:
        if key not in (state := session.state).view.buckets:
            flask.abort(404, "that group is gone")
        return responses.describe_rows(state, key)

    @routes.get("/api/rows/<int:row>")
    def get_row(row: int) -> dict[str, Any]:
        return responses.describe_row(session.state, check_row(row))

    @routes.get("/api/overlaps")
    def get_overlaps() -> dict[str, Any]:
        state = session.state
        return responses.describe_overlaps(state, session.estimate_overlaps(state))

    @routes.post("/api/<any(step, undo, redo, apply, undo_change, redo_change, regroup):verb>")
    def post_change(verb: str) -> dict[str, Any]:
        if not isinstance(request := flask.request.get_json(), dict):
            raise ValueError("the request is not a JSON object")
        revision = request.get("revision")
        changes: dict[str, Callable[[], str]] = {
            "step": lambda: session.take_step(revision, request).what,
            "undo": lambda: session.undo_step(revision).what,
            "redo": lambda: session.redo_step(revision).what,
            "apply": lambda: session.apply(revision),
            "undo_change": lambda: session.undo_change(revision),
            "redo_change": lambda: session.redo_change(revision),
            "regroup": lambda: session.regroup(revision, request),
        }
        before = session.state
        what = changes[verb]()
        after = session.state
        reply = {"what": what, "overview": responses.describe_review(after, title)}
        key = str(request.get("listed"))  # the page holds this bucket's rows, as of `revision`
        if before.revision == revision and key in before.view.buckets.keys() & after.view.buckets:
            reply["rowChanges"] = responses.describe_row_changes(before, after, key)
        return reply

    return routes
