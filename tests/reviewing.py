"""Makes a learner's folder with a discovery, and calls a review server on it."""

import numpy as np
from helpers import blobs

import ucl_fast as uf
from ucl_fast.review.server import make_app
from ucl_fast.review.session import ReviewSession

NAMES = ["ant", "bee", "cat", "dog", "<img src=x onerror=alert(1)>"]
OWN_ORIGIN = {"Origin": "http://localhost"}


def make_week(folder):
    """Discovers proposal 5 (43 rows, 4 of them stacked), 6 (30), a watched group and 3 outliers."""
    x, y = blobs(range(5), 60)
    workspace = uf.Workspace(folder)
    workspace.learn(x, np.array(NAMES)[y])
    first = blobs([7], 40)[0]
    copies = first[:1] + np.float32([[1e-4], [2e-4], [3e-4]])
    rest = [blobs([8], 30), blobs([9], 9), blobs([10, 11, 12], 1), blobs(range(5), 6, 1)]
    workspace.discover(np.concatenate([first, copies, *(rows for rows, _ in rest)]))
    return workspace


def nested(count=25):
    """Returns embeddings of three kinds with two subkinds each, and each row's subkind."""
    random, sorts = np.random.default_rng(0), np.repeat(range(6), count)
    centres = random.normal(size=(3, 32)).repeat(2, 0) + 0.45 * random.normal(size=(6, 32))
    return (centres[sorts] + 0.3 * random.normal(size=(len(sorts), 32))).astype(np.float32), sorts


def held(workspace):
    """Returns each row's class, by its name or its id, or else the row's status."""
    learner = workspace.load()
    return {
        str(row): learner.names.get(label, label) if label >= 0 else status
        for row, label, status in learner.records()[["row", "label", "status"]].itertuples(False)
    }


class Tab:
    """Acts as one browser tab, with a server of its own."""

    def __init__(self, workspace):
        self.client = make_app(ReviewSession(workspace), "secret").test_client()
        self.look()

    def get(self, path):
        return self.client.get(f"/secret/{path}")

    def look(self):
        self.overview = self.get("api/overview").json
        return self.overview

    def buckets(self, *kinds):
        return {p["key"]: p for p in self.overview["buckets"] if not kinds or p["kind"] in kinds}

    def rows(self, key):
        return self.get(f"api/buckets/{key}").json["rows"]

    def send(self, verb, **body):
        body = {"revision": self.overview["revision"], **body}
        response = self.client.post(f"/secret/api/{verb}", json=body, headers=OWN_ORIGIN)
        self.overview = response.json.get("overview", self.overview)
        return response

    def do(self, verb, **body):
        response = self.send(verb, **body)
        assert response.status_code == 200, response.json

    def step(self, action, bucket, **body):
        self.do("step", action=action, bucket=bucket, **body)
