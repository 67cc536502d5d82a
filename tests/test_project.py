"""The layers and the docs."""

import ast
import re
from pathlib import Path

import pytest
import torch

import ucl_fast as uf
from ucl_fast.experiment.recipes import Recipe, load_recipe

ROOT = Path(__file__).parents[1]
LAYERS = [
    "cli",
    "experiment",
    "learning",
    "detectors cluster metrics",
    "data",
    "ops",
    "kernels _native",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def imported_parts(source):
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "ucl_fast")


@pytest.mark.parametrize("part", [name for name in DEPTH if name != "_native"])
def test_imports_point_down(part):
    package = ROOT / "ucl_fast"
    sources = [*package.glob(f"{part}.py"), *(package / part).glob("*.py")]
    assert (
        min(DEPTH[other] for source in sources for other in imported_parts(source)) >= DEPTH[part]
    )


def test_every_public_name_loads():
    assert all(getattr(uf, name).__doc__ for name in uf.__all__)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name
)
def test_code_samples_run(page):
    for block in blocks(page, "python"):
        with torch.random.fork_rng([]):
            exec(block, {})


def test_the_recipe_sample_and_its_keys(tmp_path):
    page = ROOT / "docs/running.md"
    (tmp_path / "sample.toml").write_text(*blocks(page, "toml"))
    assert load_recipe(str(tmp_path / "sample.toml")).memory == 1000
    listed = re.search(r"Its keys are (.*)", page.read_text(encoding="utf-8"))[1]
    assert re.findall(r"`(\w+)`", listed) == list(vars(Recipe()))


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
