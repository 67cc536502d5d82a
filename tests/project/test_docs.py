"""The manual's samples run, and its links lead somewhere."""

import re

import pytest
import torch
from helpers import ROOT

from ucl_fast.experiment.recipes import Recipe, load_recipe

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name
)
def test_code_samples_run(page, own_names):
    for block in blocks(page, "python"):
        with torch.random.fork_rng([]):
            exec(block, {})


def test_the_recipe_sample_and_its_keys(tmp_path):
    page = ROOT / "docs/guide/running.md"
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
