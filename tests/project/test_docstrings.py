"""Public calls document their arguments and results, and the examples in docstrings run."""

import doctest
import importlib
import inspect
import re

import pytest
import torch
from helpers import ROOT

import ucl_fast as uf

WITH_EXAMPLES = [
    ".".join(source.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for source in sorted((ROOT / "ucl_fast").rglob("*.py"))
    if ">>> " in source.read_text(encoding="utf-8")
]


def public_calls():
    """Yields each public function and class, and the public methods that those classes define."""
    for module in (uf, uf.detectors):
        for name in module.__all__:
            value = getattr(module, name)
            if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
                continue
            yield name, value
            for key in vars(value) if isinstance(value, type) else ():
                member = getattr(value, key)
                is_ours = getattr(member, "__module__", "").startswith("ucl_fast")
                if inspect.isroutine(member) and is_ours and not key.startswith("_"):
                    yield f"{name}.{key}", member


def undocumented(call):
    """Returns the parameters and sections that the docstring lacks. A record has no Args."""
    if not (text := inspect.getdoc(call)):
        return ["a docstring"]
    if hasattr(call, "__dataclass_fields__") or hasattr(call, "_fields"):
        return []
    signature = inspect.signature(call)
    names = [name for name in signature.parameters if name != "self" and name[0] != "_"]
    if isinstance(call, type) and call.__init__ is torch.nn.Module.__init__:
        names = []
    missing = [name for name in names if not re.search(rf"^ +\**{name}:", text, re.MULTILINE)]
    gives = inspect.isroutine(call) and signature.return_annotation not in (None, "None")
    if gives and not re.search(r"^(Returns|Yields):", text, re.MULTILINE):
        missing.append("Returns")
    return missing


@pytest.mark.parametrize("call", [pytest.param(call, id=name) for name, call in public_calls()])
def test_a_public_call_documents_its_arguments_and_result(call):
    assert undocumented(call) == []


def test_a_missing_section_is_seen():
    def scale(rows, factor) -> int:
        """Scales rows.

        Args:
            rows: What is scaled.
        """

    assert undocumented(scale) == ["factor", "Returns"]


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_run(module, own_names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng([]):
        failed, tried = doctest.testmod(importlib.import_module(module))
    assert tried and not failed
