import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA must leave mapped files out")
def test_no_copy_of_a_mapped_input_and_no_large_matrix(python):
    """The input takes 256 MB, and each n x k matrix would take more. The cap allows 100 MB."""
    printed = python("""
import re, resource
import numpy as np
import ucl_fast as uf

made = np.lib.format.open_memmap("x.npy", "w+", np.float16, (250_000, 512))
made[:600] = np.random.default_rng(0).normal(size=(600, 512))
x = np.load("x.npy", mmap_mode="r")
uf.energy(x[:9999])  # starts the threads
used = 1024 * int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, (used + 100_000_000,) * 2)
try:
    x.copy()
except MemoryError:
    print("capped")
print(uf.score_logits(x)["entropy"][-1].round(3), uf.task_confidence(x, None, [512])[-1].round(3))
print(uf.kmeans(x, 2, max_iter=1).labels.shape, uf.herd_by_class(x, np.arange(len(x)) // 500, 1)[9])
print(uf.assign(x[:, :16], x[:300, :16])[1][0], uf.neighbours(x[:, :16], 1, x[:300, :16])[1][0, 0])
print(uf.neighbours(x[:300], 1, x)[0][7, 0], uf.neighbours(x[:300], 1, x, metric="cosine")[0][7, 0])
""")
    assert printed.split("\n") == ["capped", "6.238 0.002", "(250000,) [4500]", "0.0 0.0", "7 7"]
