"""Ctrl-C must stop the C++ kernels. Each job would far outlast the `python` fixture's limit."""

import pytest

INTERRUPTED = """
import os, signal, threading
import numpy as np, torch, ucl_fast as uf
torch.set_num_threads({threads})
rng = np.random.default_rng(0)
x = rng.standard_normal((60_000, 64), dtype=np.float32)
signal.signal(signal.SIGINT, signal.default_int_handler)
before = uf.kmeans(x[:2000], 5).inertia
many, most = np.tile(x, (10, 1)), torch.from_numpy(x[:1]).expand(4_000_000, 64)
threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    {job}
except KeyboardInterrupt:
    print("stopped", uf.kmeans(x[:2000], 5).inertia == before)
"""
JOBS = {
    "assign": "uf.assign(most, torch.from_numpy(many))",
    "many restarts": "uf.kmeans(x, 100, n_init=20_000)",
    "one long iteration": "uf.kmeans(most, len(many), init=many)",
    "seeding": "uf.kmeans(many, 300_000)",
    "herd": "uf.herd(many, len(many))",
    # The calling thread is done with the small class at once, and must keep looking.
    "one long class": "uf.herd_by_class(many, (np.arange(len(many)) > 1).astype(int), len(many))",
    "neighbours": "uf.neighbours(most, 5, torch.from_numpy(many))",
}


@pytest.mark.parametrize(
    ("job", "threads"), [*((job, 2) for job in JOBS), ("assign", 1), ("herd", 1)]
)
def test_ctrl_c_stops_a_kernel_and_later_calls_are_unharmed(python, job, threads):
    assert python(INTERRUPTED.format(threads=threads, job=JOBS[job])) == "stopped True"
