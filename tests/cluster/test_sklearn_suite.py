"""scikit-learn's own K-means tests, from the installed package, against our KMeans."""

import json
import os
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

WORDING = "Regex pattern did not match"  # pytest says so only if the class was the right one
# Every case that fails: its name, a part of its error, and the reason.
FAILING = {
    "test_kmeans_verbose*": (
        "Initialization complete",
        "The fit is one native call, so verbose prints one line at the end, not one an iteration.",
    ),
    "test_sample_weight_init*": ("_init_centroids", "It calls a private method."),
    "test_sample_weight_zero*": ("_init_centroids", "It calls a private method."),
    "test_warning_n_init_precomputed_centers*": (WORDING, "A RuntimeWarning, in other words."),
    "test_warning_elkan_1_cluster": (WORDING, "A RuntimeWarning, in other words."),
    "test_kmeans_warns_less_centers_than_unique_points*": (
        WORDING,
        "A ConvergenceWarning, whose hint is in other words.",
    ),
    "test_wrong_params*The shape of the initial centers*": (
        WORDING,
        "A ValueError, in other words.",
    ),
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Those that built a KMeans. The file's others test MiniBatchKMeans and helper functions."""
    folder = tmp_path_factory.mktemp("sklearn")
    (folder / "pytest.ini").touch()
    ours = ("PYTEST_", "SKLEARN_")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
    paths = [str(Path(__file__).parent), *filter(None, [environment.get("PYTHONPATH")])]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-p", "sklearn_plugin"]
    done = subprocess.run(
        [*command, "--pyargs", "sklearn.cluster.tests.test_k_means"],
        env=environment | {"PYTHONPATH": os.pathsep.join(paths)},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode in (0, 1) and (folder / "cases.json").exists(), done.stdout + done.stderr
    return json.loads((folder / "cases.json").read_text(encoding="utf-8"))


def test_ours_passes_all_but_the_listed_cases(cases):
    assert [name for name, case in cases.items() if not case["only_ours"]] == []
    surprises = {}
    for name, case in cases.items():
        listed = [error for pattern, (error, _) in FAILING.items() if fnmatchcase(name, pattern)]
        if not (listed[0] in (case["error"] or "") if listed else case["error"] is None):
            surprises[name] = case["error"] or "passes, and is listed as failing"
    assert surprises == {}
    assert [p for p in FAILING if not any(fnmatchcase(name, p) for name in cases)] == []
    passed = sum(case["error"] is None for case in cases.values())
    print(f"{passed} of {len(cases)} cases pass")
    assert len(cases) >= 140 and passed >= 0.85 * len(cases)
