"""A program written against an earlier release keeps working.

After adding to the documented names, pin them too with
`PYTHONPATH=tests python tests/project/test_public_api.py`.
"""

import inspect
import json

import pytest
import typer.main
from helpers import FIXTURES

import ucl_fast as uf
from ucl_fast.cli import app

PINNED = FIXTURES / "public_api.json"


def parameters(function):
    """Lists the parameters, with the place of a positional one and any default."""
    found = []
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        if p.name.startswith("_"):
            continue
        default = getattr(p.default, "__name__", repr(p.default))
        position = "" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else f"{place}:"
        optional = p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        found.append(position + p.name + f"={default}" * optional)
    return found


def documented_members(kind, exported):
    """Returns the public members with a docstring, but for those of an exported base class."""
    bases = [base for base in kind.__mro__[1:] if base in exported]
    return {
        name
        for owner in kind.__mro__
        if owner.__module__.startswith("ucl_fast")
        for name, member in vars(owner).items()
        if not name.startswith("_")
        and (inspect.isroutine(member) or isinstance(member, property))
        and getattr(member, "__module__", "ucl_fast").startswith("ucl_fast")
        and member.__doc__
        and not any(hasattr(base, name) for base in bases)
    }


def surface():
    """Returns the parameters of each call and command that the reference documents."""
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (uf, uf.detectors)
        for name in set(module.__all__) - {"detectors"}
    }
    classes, found = [value for value in public.values() if isinstance(value, type)], {}
    for path, value in public.items():
        if not callable(value):
            found[path] = [repr(value)]
        elif value in classes and issubclass(value, Exception):
            found[path] = []
        else:
            found[path] = parameters(value)
        for name in documented_members(value, classes) if value in classes else ():
            member = getattr(value, name)
            found[f"{path}.{name}"] = parameters(member) if inspect.isroutine(member) else []
    for name, command in typer.main.get_command(app).commands.items():
        found[f"ucl-fast {name}"] = [
            f"{place}:" * (not p.opts[0].startswith("-"))
            + p.opts[0]
            + f"={p.default}" * (not p.required)
            for place, p in enumerate(command.params)
        ]
    return found


def breaks(pinned, current):
    """Lists what is gone or changed, and new parameters that have no default."""
    problems = [name for name in pinned if name not in current]
    for name in pinned.keys() & current.keys():
        kept = {*current[name], *(p.partition("=")[0] for p in current[name])}  # may gain a default
        problems += [f"{name} lost {p}" for p in pinned[name] if p not in kept]
        problems += [
            f"{name} needs {p}" for p in current[name] if p not in pinned[name] and "=" not in p
        ]
    return problems


def test_nothing_that_was_released_has_changed():
    pinned, current = json.loads(PINNED.read_text()), surface()
    assert breaks(pinned, current) == [] and pinned == current


@pytest.mark.parametrize(
    "changed", [lambda b, a=1: 0, lambda a, b=2: 0, lambda a, b: 0, lambda a, b=1, *, c: 0]
)
def test_a_break_is_seen(changed):
    assert breaks({"f": parameters(lambda a, b=1: 0)}, {"f": parameters(changed)})


if __name__ == "__main__":
    if problems := breaks(json.loads(PINNED.read_text()), surface()):
        raise SystemExit("\n".join(problems))
    lines = (
        f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(surface().items())
    )
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
