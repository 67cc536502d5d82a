"""The manual's samples run, its links resolve, its reference is complete, and it stays short."""

import re
import runpy

import pytest
import torch
import typer.main
from helpers import ROOT

import ucl_fast as uf
from ucl_fast.cli import app
from ucl_fast.experiment.recipes import Recipe, load_recipe

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MAX_WORDS = 18_000


def read(page):
    return page.read_text(encoding="utf-8")


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read(page), re.DOTALL)


def anchors(page):
    """Returns the anchors that GitHub and MkDocs give the page's headings."""
    headings = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [p for p in PAGES if code_blocks(p, "python")], ids=page_id)
def test_code_samples_run(page, own_names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in code_blocks(page, "python"):
        with torch.random.fork_rng([]):
            exec(block, {})


def test_the_readmes_sample_prints_what_its_comment_says(capsys):
    (block,) = code_blocks(ROOT / "README.md", "python")
    exec(block, {})
    assert capsys.readouterr().out.split() == re.findall(r"print\(.*# (\d+)", block)


def test_the_recipe_sample_and_its_keys(tmp_path):
    page = ROOT / "docs/guide/running.md"
    (tmp_path / "sample.toml").write_text(*code_blocks(page, "toml"))
    assert load_recipe(str(tmp_path / "sample.toml")).memory == 1000
    listed = re.search(r"Its keys are (.*)", read(page))[1]
    assert re.findall(r"`(\w+)`", listed) == list(vars(Recipe()))


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:ucl_fast|csrc|kernels|tests|docs)/[\w./]*)`", read(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_each_public_name_is_on_one_reference_page():
    public = [
        f"{module.__name__}.{name}"
        for module in (uf, uf.detectors)
        for name in module.__all__
        if name != "detectors"
    ]
    listed = [
        name
        for page in ROOT.glob("docs/reference/*.md")
        for name in re.findall(r"^::: (\S+)", read(page), re.MULTILINE)
    ]
    assert sorted(listed) == sorted(public)


def test_the_command_reference_has_each_command_and_option():
    pytest.importorskip("mkdocs")
    hooks = runpy.run_path(str(ROOT / "docs/site_hooks.py"))
    assert hooks["COMMANDS_MARKER"] in read(ROOT / "docs/reference/commands.md")
    sections = dict(
        re.findall(r"(?s)### ucl-fast (\S+)(.*?)(?=\n##|$)", hooks["render_commands"]())
    )
    for name, command in typer.main.get_command(app).commands.items():
        options = [one.opts[0] for one in command.params if one.opts[0].startswith("-")]
        assert name in sections and all(f"`{option}" in sections[name] for option in options)


def test_the_guide_names_each_detector():
    named = set(re.findall(r"`(\w+)`", read(ROOT / "docs/guide/detectors.md")))
    exported = {name: getattr(uf.detectors, name) for name in uf.detectors.__all__}
    detectors = {
        name
        for name, value in exported.items()
        if isinstance(value, type) and issubclass(value, uf.detectors.Detector)
    }
    bases = {name for name in detectors if name.endswith("Detector")} | {"ForModel"}
    assert detectors - bases - named == set()


def test_the_manual_stays_short():
    """Counts words as `wc -w` does, in all pages but the tables that `make tables` writes."""
    written = [page for page in PAGES if not page.match("docs/benchmarks/tables-*.md")]
    assert sum(len(read(page).split()) for page in written) <= MAX_WORDS
