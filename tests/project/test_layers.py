"""Imports point down the layers, and no package reads another's private members."""

import ast
import re

import pytest
from helpers import ROOT

LAYERS = [
    "cli",
    "review ranking diagnostics deploy",
    "experiment",
    "workspace",
    "learner",
    "discovery",
    "training",
    "models store",
    "detectors cluster metrics",
    "data",
    "ops",
    "kernels _native",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imported_parts(source):
    """But for the package itself, whose public names the command line uses."""
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "ucl_fast" and name[1:])


@pytest.mark.parametrize("part", [name for name in DEPTH if name != "_native"])
def test_imports_point_down(part):
    package = ROOT / "ucl_fast"
    sources = [*package.glob(f"{part}.py"), *(package / part).rglob("*.py")]
    used = {other for source in sources for other in imported_parts(source)}
    assert sources and [other for other in used if DEPTH[other] < DEPTH[part]] == []


def test_the_engine_stays_in_the_learner_package():
    sources = (ROOT / "ucl_fast").rglob("*.py")
    users = {s for s in sources if "ucl_fast.learner.engine" in s.read_text(encoding="utf-8")}
    assert {source.relative_to(ROOT).parts[1] for source in users} == {"learner"}


def private_reads(texts):
    """For {package: sources}: the underscore members that one package makes and another reads."""
    made, read = {}, {}
    for part, sources in texts.items():
        nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
        stored = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
        named = [n for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef)]
        made[part] = {getattr(n, "attr", getattr(n, "id", "")) for n in stored} | {
            n.name for n in named
        }
        imported = [a.name for n in nodes if isinstance(n, ast.ImportFrom) for a in n.names]
        members = [
            n for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) != "self"
        ]
        read[part] = {*imported, *(n.attr for n in members)}
    ours = {
        name for names in made.values() for name in names if re.fullmatch(r"_[a-zA-Z]\w*", name)
    }
    return {(part, name) for part in texts for name in read[part] & ours - made[part]}


def test_no_package_reads_anothers_underscore_members():
    folders = (ROOT / "ucl_fast" / part for part in DEPTH)
    texts = {f.name: [p.read_text(encoding="utf-8") for p in f.rglob("*.py")] for f in folders}
    assert private_reads(texts) == set()
    planted = {"cli": ["learner._engine.learn()"]}
    assert private_reads(texts | planted) == {("cli", "_engine")}
