"""Compiles the Triton kernels for each card without a GPU, and checks what they need of it."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import ROOT

pytest.importorskip("triton")

# What one block may use. sm_80 has 163 KB, but is held to the 99 KB of sm_86 and sm_89.
SHARED_MEMORY = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}
SHARED_MEMORY |= {100: 227 * 1024, 120: 99 * 1024}


@pytest.fixture(scope="module")
def reports():
    def compile_for(card):
        command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), str(card)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    with ThreadPoolExecutor(3) as pool:
        return dict(zip(SHARED_MEMORY, pool.map(compile_for, SHARED_MEMORY), strict=True))


@pytest.fixture(params=SHARED_MEMORY, ids="sm_{}".format)
def card(request):
    return request.param


def kernels(reports, card, *names):
    chosen = [k for k in reports[card]["kernels"] if not names or k["kernel"] in names]
    assert chosen
    return chosen


def test_every_kernel_is_compiled(reports, card):
    sources = (ROOT / "kernels").glob("*.py")
    lines = [line for source in sources for line in source.read_text().splitlines()]
    defined = {line[4:].split("(")[0] for line in lines if line.startswith("def ")}
    expected = {name for name in defined if name.endswith("_kernel")}
    assert {k["kernel"] for k in kernels(reports, card)} == expected


def test_shared_memory_fits_the_card(reports, card):
    assert [k for k in kernels(reports, card) if k["shared"] > SHARED_MEMORY[card]] == []


def test_no_register_spills(reports, card):
    assert [k for k in kernels(reports, card) if k["stack"]] == []


def test_no_float_atomics(reports, card):
    assert [k for k in kernels(reports, card) if k["float_atomics"]] == []


def test_one_half_precision_product_ranks_every_type(reports, card):
    ranking = kernels(reports, card, "assign_kernel", "bounds_kernel")
    assert {k["input"] for k in ranking} >= {"torch.float16", "torch.float32", "torch.float64"}
    for k in ranking:
        assert k["dots"] == (2 if k["kernel"] == "assign_kernel" else 1), k  # and one to rank again
        if card >= 80:
            few = k["constants"].get("QUERIES") == "16"
            assert k["products"] == [
                "mma" if few else {90: "wgmma", 100: "tcgen05"}.get(card, "mma")
            ], k
            assert k["operands"] == ["f16"], k
            assert k["async_copies"], k


def test_no_recompile_when_the_rows_clusters_or_width_change(reports, card):
    assert reports[card]["recompiles"] == dict.fromkeys(
        ["assign", "kmeans", "widths", "neighbours", "scores"], 0
    )
