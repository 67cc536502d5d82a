"""The server answers only its own page, serves only what it should, and says what it lacks."""

import socket
import sys

import pytest
from helpers import blobs
from reviewing import OWN_ORIGIN

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.workspace import draft


def test_the_token_the_host_and_the_origin_are_checked(tab):
    row, client = tab.rows("proposal-5")[0], tab.client
    for path in ("", "static/main.js", "api/overview", f"images/{row}"):
        response = tab.get(path)
        assert response.status_code == 200
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
        refused = [
            client.get(f"/{path}"),
            client.get(f"/secrét/{path}"),
            client.get(f"/secret/{path}", headers={"Host": "localhost.example"}),
            client.get(f"/secret/{path}", headers={"Origin": "http://localhost:1"}),
        ]
        assert [response.status_code for response in refused] == [403] * 4
    body = {"revision": tab.overview["revision"]}
    for headers in ({}, {"Origin": "null"}, {"Origin": "http://site.example"}):
        assert client.post("/secret/api/apply", json=body, headers=headers).status_code == 403
    assert client.post("/secret/api/apply", data=body, headers=OWN_ORIGIN).status_code == 415
    assert tab.look()["isPending"]


def test_only_known_rows_and_the_pages_own_files_are_served(tab):
    for path in ("images/1", "images/learner.json", "api/rows/1", "static/..%2Fserver.py"):
        assert tab.get(path).status_code == 404
    tile = tab.get(f"images/{tab.rows('outliers')[0]}")
    assert tile.mimetype == "image/svg+xml" and b">row " in tile.data


def test_the_command_says_what_it_lacks(workspace, tmp_path, monkeypatch, capsys):
    def error(*arguments):
        assert main(["review", *map(str, arguments)]) == 1
        return capsys.readouterr().err

    assert "no saved learner" in error(tmp_path)
    uf.Workspace(tmp_path / "new").learn(*blobs(range(2), 30))
    assert "run discover first" in error(tmp_path / "new")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on port {port}" in error(workspace.folder, "--port", port)
    (workspace.folder / draft.DRAFT_FILE).write_text("{")
    assert "delete it to begin" in error(workspace.folder)
    monkeypatch.delitem(sys.modules, "ucl_fast.review.server")
    monkeypatch.setitem(sys.modules, "flask", None)
    assert "ucl-fast[review]" in error(workspace.folder)


@pytest.mark.parametrize("key", ["proposal-5", "removed"])
def test_a_reply_has_only_the_changes_to_the_rows_that_the_page_holds(tab, key):
    rows = tab.rows("proposal-5")
    remove = {"action": "move", "bucket": "proposal-5", "to": "removed"}
    requests = [("step", remove | {"rows": ids}) for ids in (rows[:1], rows[5:9:3], rows[-1:])]
    requests += [("undo", {}), ("undo", {}), ("step", remove), ("undo", {})]
    for number, (verb, body) in enumerate(requests):
        held_rows = tab.rows(key)
        changes = tab.send(verb, listed=key, **body).json["rowChanges"]
        assert number > 0 or len(changes["rows"]) <= 1
        held_rows[changes.pop("start") : changes.pop("end")] = changes["rows"]
        assert changes | {"rows": held_rows} == tab.get(f"api/buckets/{key}").json
    assert "rowChanges" not in tab.send("redo", listed="nowhere").json
