"""A pytest plugin that puts our KMeans under scikit-learn's tests, and writes down each result."""

import functools
import json
from pathlib import Path

import pytest
import sklearn.cluster

import ucl_fast as uf

CASES, BUILT = {}, []
THEIRS = sklearn.cluster.KMeans


def counted(init):
    @functools.wraps(init)
    def build(self, *arguments, **options):
        BUILT.append(type(self))
        init(self, *arguments, **options)

    return build


for cls in (uf.KMeans, THEIRS):
    cls.__init__ = counted(cls.__init__)
# The second is the class that the function k_means builds.
sklearn.cluster.KMeans = sklearn.cluster._kmeans.KMeans = uf.KMeans


def pytest_collection_modifyitems(items):
    """Leaves out MiniBatchKMeans' cases, which would only take time."""
    items[:] = [item for item in items if "minibatch" not in item.name.lower()]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if BUILT or report.failed:
        error = None if call.excinfo is None else call.excinfo.exconly()
        CASES[item.name] = {"error": error, "only_ours": set(BUILT) == {uf.KMeans}}
    BUILT.clear()
    return report


def pytest_sessionfinish():
    Path("cases.json").write_text(json.dumps(CASES), encoding="utf-8")
