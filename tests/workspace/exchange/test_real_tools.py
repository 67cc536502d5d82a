"""Images go to the real Label Studio and FiftyOne and back, by the steps that `share` prints.

`make test-tools` installs both. They run on loopback, with their telemetry off.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from annotating import check_review, enter_copy, held, make_week, review, short
from playwright.sync_api import expect, sync_playwright

from ucl_fast.cli import main

pytestmark = pytest.mark.tools
EMAIL, SECRET = "someone@example.com", secrets.token_hex(16)


@pytest.fixture(scope="module")
def week(shapes, tmp_path_factory):
    return make_week(shapes, tmp_path_factory.mktemp("week"))


@pytest.fixture
def members(week, tmp_path, monkeypatch):
    return enter_copy(week, tmp_path, monkeypatch)


def environment(tool, **more):
    path = os.pathsep.join([str(Path(os.environ[tool], "bin")), os.environ["PATH"]])
    return os.environ | {"PATH": path, "PYTHONPATH": ""} | more


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def serving(command, port, env=None):
    with Path("server.log").open("w") as log:
        process = subprocess.Popen(
            command, shell=True, env=env, stdout=log, stderr=log, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 600
        while True:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            is_starting = process.poll() is None and time.monotonic() < deadline
            assert is_starting, Path("server.log").read_text()
            time.sleep(0.5)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def accept_and_undo(export, expected, *options):
    assert main(["accept", "model", "--from", str(export), *options]) == 0, export
    check_review(expected)
    assert main(["undo", "model"]) == 0


class Studio:
    def __init__(self, port):
        self.address = f"http://127.0.0.1:{port}"

    def read(self, path, body=None):
        headers = {"Authorization": f"Token {SECRET}", "Content-Type": "application/json"}
        content = None if body is None else json.dumps(body).encode()
        with build_opener(ProxyHandler({})).open(
            Request(self.address + path, content, headers)
        ) as r:
            return r.read()

    def call(self, path, body=None):
        return json.loads(self.read(f"/api/{path}", body))

    def annotate(self, task, title, **more):
        kind = ("new_class", "textarea", "text") if title == "2024" else ("class", *["choices"] * 2)
        result = {"from_name": kind[0], "to_name": "image", "type": kind[1]}
        body = {"result": [result | {"value": {kind[2]: [title]}}], **more}
        self.call(f"tasks/{task['id']}/annotations/", body)

    def export(self, project, kind):
        path = Path(f"export-{kind}.{kind[:4].lower()}")
        path.write_bytes(self.read(f"/api/projects/{project}/export?exportType={kind}"))
        return path


@contextlib.contextmanager
def logged_in(studio):
    offline = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(120_000)
        page.goto(f"{studio.address}/user/login/")
        page.fill("#email", EMAIL)
        page.fill("#password", SECRET)
        with page.expect_navigation():
            page.press("#password", "Enter")
        try:
            yield page
        finally:
            page.screenshot(path="last-page.png")
            browser.close()


def submit(page):
    with page.expect_response(lambda r: r.request.method == "POST" and "/annotations" in r.url):
        page.get_by_role("button", name=re.compile("submit", re.IGNORECASE)).first.click()


def test_label_studio(members, capsys):
    assert main(["share", "model", "my studio", "--format", "label-studio", "--link"]) == 0
    printed, port = capsys.readouterr().out, free_port()
    env = environment(
        "UCL_FAST_LABEL_STUDIO",
        COLLECT_ANALYTICS="false",
        LATEST_VERSION_CHECK="false",
        SENTRY_DSN="",
        FRONTEND_SENTRY_DSN="",
        LABEL_STUDIO_BASE_DATA_DIR=str(Path("data").absolute()),
        LABEL_STUDIO_ENABLE_LEGACY_API_TOKEN="true",
        XDG_CONFIG_HOME=str(Path("config").absolute()),
    )
    command = re.search("LABEL_STUDIO_.*", printed)[0] + (
        f" --no-browser --internal-host 127.0.0.1 --port {port} --username {EMAIL} "
        f"--password {SECRET} --user-token {SECRET}"
    )
    titles, expected = review(members)
    with serving(command, port, env):
        studio = Studio(port)
        config = Path(re.search(r"with (.*config\.xml)", printed)[1]).read_text()
        project = studio.call("projects/", {"title": "week", "label_config": config})["id"]
        images = re.search("absolute path: (.*)", printed)[1]
        studio.call("storages/localfiles/", {"project": project, "path": images})
        written = json.loads(Path(re.search("Import (.*)", printed)[1]).read_text())
        studio.call(f"projects/{project}/import", written)
        listed = studio.call(f"tasks/?project={project}&fields=all&page_size=100")["tasks"]
        tasks = {short(task["data"]["file"]): task for task in listed}
        scores = [task["predictions"][0]["score"] for task in written]
        assert [task["predictions"][0]["score"] for task in listed] == pytest.approx(scores)

        by_hand = next(file for file, title in titles.items() if title == "sea $5")
        named, skipped, twice = members[4][-3:]
        with logged_in(studio) as page:
            widths = page.evaluate(
                """urls => Promise.all(urls.map(async url => {
                    const image = new Image();
                    image.src = url;
                    await image.decode();
                    return image.naturalWidth;
                }))""",
                [task["data"]["image"] for task in listed],
            )
            assert widths == [8] * 56
            page.goto(f"{studio.address}/projects/{project}/data?task={tasks[by_hand]['id']}")
            page.locator('input[name="sea _5"]').click()
            submit(page)
            page.goto(f"{studio.address}/projects/{project}/data?task={tasks[named]['id']}")
            expect(page.locator('input[name="proposed 4"]')).to_be_checked(timeout=120_000)
            page.locator('[name="proposal_name"]').fill("castle")
            submit(page)
        for file in titles.keys() - {by_hand}:
            studio.annotate(tasks[file], titles[file])
        studio.annotate(tasks[skipped], "junk", was_cancelled=True)
        for _ in range(2):
            studio.annotate(tasks[twice], "proposed 4")
        kinds = ("JSON", "JSON_MIN", "CSV", "TSV")
        for export in (studio.export(project, kind) for kind in kinds):
            assert main(["accept", "model", "--from", str(export)]) == 1
            assert "annotate and export them too" in capsys.readouterr().err
            accept_and_undo(export, expected, "--missing", "keep")
            shutil.copy(export, f"agreed-{export.name}")
        studio.annotate(tasks[twice], "junk")
        for export in (studio.export(project, kind) for kind in kinds):
            assert main(["accept", "model", "--from", str(export), "--missing", "keep"]) == 1
            assert "with another class" in capsys.readouterr().err


EDIT_AND_EXPORT = """
import json, sys
import fiftyone as fo

name, titles, tags = json.loads(sys.argv[1])
dataset = fo.load_dataset(name)
for sample in dataset.iter_samples(autosave=True):
    label = sample.ground_truth
    file = "/".join(label["file"].split("/")[-2:])
    assert 0 <= label.confidence <= 1 and sample.media_type == "image"
    label.label = titles.get(file, label.label)
    sample.tags = tags.get(file, [])
if not tags:
    kinds = fo.types
    dataset.export("labels", kinds.FiftyOneImageClassificationDataset)
    dataset.export(
        labels_path="alone.json",
        dataset_type=kinds.FiftyOneImageClassificationDataset,
        include_confidence=True,
        classes=dataset.distinct("ground_truth.label"),
    )
    dataset.export("parts", kinds.FiftyOneDataset, use_dirs=True, export_media=False)
    dataset.export("legacy", kinds.LegacyFiftyOneDataset)
    dataset.export("tree", kinds.ImageClassificationDirectoryTree)
    dataset.export("table", kinds.CSVDataset, fields=["filepath", "ground_truth.label"])
"""


def test_fiftyone(members, capsys):
    env = environment(
        "UCL_FAST_FIFTYONE",
        FIFTYONE_DO_NOT_TRACK="true",
        FIFTYONE_DATABASE_DIR=str(Path("database").absolute()),
        HOME=str(Path.cwd()),
    )

    def annotate(name, titles, tags, *options):
        assert main(["share", "model", name, "--format", "fiftyone", *options]) == 0
        printed = capsys.readouterr().out
        create, export = re.findall("fiftyone datasets .*", printed)
        subprocess.run(create, shell=True, env=env, check=True)
        changes = json.dumps([name, titles, tags])
        subprocess.run(export, shell=True, env=env, check=True)  # which the next one must replace
        subprocess.run(["python", "-c", EDIT_AND_EXPORT, changes], env=env, check=True)
        subprocess.run(export, shell=True, env=env, check=True)
        return Path(name, "export")

    with contextlib.ExitStack() as stack:
        if shutil.which("mongod"):
            Path("database").mkdir()
            port = free_port()
            command = f"mongod --dbpath database --bind_ip 127.0.0.1 --port {port} --nounixsocket"
            stack.enter_context(serving(command, port))
            env["FIFTYONE_DATABASE_URI"] = f"mongodb://127.0.0.1:{port}"
        titles, expected = review(members)
        printed = annotate(
            "my week", titles | {members[4][-1]: "proposed 4 = castle"}, {}, "--link"
        )
        for export in (printed, "labels", "alone.json", "parts", "legacy", "tree", "table"):
            accept_and_undo(export, expected)

        files = members[5][:3]
        tags = {files[1]: ["junk"], files[2]: ["seen"]}
        export = annotate("predicted", {files[0]: "bed"}, tags, "--predict", "batch")
        assert main(["correct", "model", str(export)]) == 0
        assert [*map(held().get, files)] == ["bed", "junk", None]
