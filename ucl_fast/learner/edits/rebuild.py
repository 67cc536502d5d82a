"""A new learner with other settings, such as another backbone, from the rows that one holds."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ucl_fast.data.base import some
from ucl_fast.data.items import ItemsSource
from ucl_fast.data.rows import Progress, between
from ucl_fast.learner.edits.pool import pooled
from ucl_fast.learner.engine import Engine, Outcome
from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.ledger import Keyed, Ledger, keys_of
from ucl_fast.learner.state.state import State, read_keyed
from ucl_fast.learner.tasks import Task, blank_state
from ucl_fast.models.network import ContiguousInput, Network
from ucl_fast.ops.devices import no_autocast
from ucl_fast.ops.inputs import InputWarning

_AT_ONCE = 64
_FRAMING = ("image_size", "value_range")


def learn_again(
    old: Settings,
    state: State,
    new: Engine,
    arguments: Mapping[str, Any],
    settings: Mapping[str, Any],
    progress: Progress | None,
) -> None:
    """Teaches a new engine all the classes of `state` as one task, with no undo step."""
    if (state.framing is None) != (new.settings.backbone is None):
        had, given = ("embeddings", "a") if state.framing is None else ("images", "no")
        raise ValueError(f"this learner holds {had}, so it cannot be rebuilt with {given} backbone")
    if new.settings.class_names != old.class_names:
        raise ValueError(
            "a classifier's classes have the first ids, so a rebuilt learner keeps class_names, "
            "and cannot gain or lose a classifier; make a new learner"
        )
    new.check_room(len(state.catalogue.learned))
    places = np.flatnonzero(state.ledger.alive)
    read = 0.2 if new.settings.method.trains else 1.0  # the share of the work before any training
    with no_autocast(new.device), torch.inference_mode(False):
        if _has_same_features(old, new.settings, arguments, settings):
            model = Network(copy.deepcopy(state.model.encoder), new.settings.method.make_head())
            empty = Catalogue(), Ledger(), None, True
            blank = State.of(new.settings, model.to(new.device).eval(), state.framing, *empty)
            seen = state.ledger.keyed(places, True)
        else:
            places = _with_their_files(state, places, between(progress, 0, 0.1))
            files = state.ledger.files[places]
            learned = ItemsSource(files[state.ledger.labels[places] >= 0].tolist())
            blank = blank_state(new.settings, learned, new.device)
            reading = between(progress, 0.1, read)
            seen = read_keyed(ItemsSource(files.tolist()), blank, reading, new.ranks)
        learning = between(progress, read, 1)
        task = Task(new.settings, blank, new.device, new.ranks, learning, new.method_state)
        new.change(lambda: Outcome(_learned_again(task, state, places, seen), None))
    if progress:
        progress(1000, 1000)


def inherited_arguments(
    engine: Engine, state: State, changes: Mapping[str, Any], defaults: Callable[..., Settings]
) -> dict[str, Any]:
    """Those that the learner was made with. A default is left out, to follow the new settings."""
    own = engine.settings
    given = {field.name: getattr(own, field.name) for field in dataclasses.fields(own)}
    given |= dataclasses.asdict(given.pop("training"))
    usual = defaults(backbone=own.backbone, method=own.method)
    follows = [
        key for key in ("clusterer", "detector", "augment") if given[key] == vars(usual)[key]
    ]
    if own.method == defaults(backbone=own.backbone).method:
        follows.append("method")
    elif "method" not in changes:
        given["method"] = engine.method_state.untrained()
    if (own.memory, own.memory_per_class) == (usual.memory, usual.memory_per_class):
        follows += ["memory", "memory_per_class"]
    if own.training.first_epochs == own.training.epochs:
        follows.append("first_epochs")
    inner = state.model.encoder.backbone
    if isinstance(own.backbone, nn.Module) and own.keeps_features:
        assert isinstance(inner, ContiguousInput)
        given["backbone"] = inner.module  # after `load`, only this one has the saved weights
    place = {"device": engine.device, "process_group": engine.ranks.group}
    return {key: value for key, value in given.items() if key not in follows} | place


def _has_same_features(
    old: Settings, new: Settings, arguments: Mapping[str, Any], changes: Mapping[str, Any]
) -> bool:
    is_alike = all(getattr(new, key) == arguments[key] for key in _FRAMING)
    is_same = "backbone" not in changes or changes["backbone"] == old.backbone
    return old.keeps_features and new.keeps_features and is_same and is_alike


def _with_their_files(state: State, places: np.ndarray, progress: Progress) -> np.ndarray:
    """Those of the rows whose files still give their ids. It names the others."""
    ledger = state.ledger
    files, keys = ledger.files[places], ledger.keys[places]
    has_file, now = files.astype(bool), np.full(len(places), -1)
    rows = np.flatnonzero(has_file)
    for start in range(0, len(rows), _AT_ONCE):
        part = rows[start : start + _AT_ONCE]
        now[part] = _keys_now(state, files[part].tolist())
        progress(start + len(part), len(rows))
    if (is_good := now == keys).all():
        return places
    losses = {
        "rows have no file": [f"row {key}" for key in keys[~has_file]],
        "files are gone or unreadable": files[has_file & (now < 0)].tolist(),
        "files have changed": files[(now >= 0) & ~is_good].tolist(),
    }
    told = "; ".join(f"{len(own)} {what} ({some(own)})" for what, own in losses.items() if own)
    left = state.catalogue.answers_of(ledger.labels[places[is_good]])
    if empty := np.setdiff1d(state.catalogue.answers, left).tolist():
        names = dict(state.catalogue.names)
        raise ValueError(
            f"the classes {some([names.get(c, str(c)) for c in empty], 10)} would have no image: "
            f"{told}. Put the files back, learn those classes from files, or drop them"
        )
    warnings.warn(f"the new learner lacks some rows: {told}", InputWarning, stacklevel=4)
    return places[is_good]


def _keys_now(state: State, files: list[str]) -> list[int]:
    """The id that each file gives the old learner today, or -1 if it cannot be read."""
    framing = state.framing and replace(state.framing, is_strict=False)
    try:
        keys: list[int] = keys_of(ItemsSource(files).read(slice(None), framing)).tolist()
    except ValueError:
        return [-1] if len(files) == 1 else [_keys_now(state, [file])[0] for file in files]
    return keys


def _learned_again(task: Task, old: State, places: np.ndarray, seen: Keyed) -> State:
    labels, batches = old.ledger.labels[places], old.ledger.batches[places]
    state = task.learn(seen[labels >= 0], torch.from_numpy(labels[labels >= 0]).to(task.device), {})
    # One logit of a merged class may have lost its rows.
    catalogue = old.catalogue.only(np.isin(old.catalogue.learned, state.catalogue.learned))
    answers = catalogue.answers_of(np.array(state.catalogue.learned)).tolist()
    catalogue = replace(catalogue, learned=state.catalogue.learned, answers=tuple(answers))
    # Images that differed may be one in the new frame. A class counts first, and the pool last.
    order = np.lexsort((labels, labels < 0))
    firsts = np.sort(order[np.unique(seen.keys[order], return_index=True)[1]])
    loose = firsts[labels[firsts] < 0]
    ledger = state.ledger.added(seen[loose], labels[loose], batches[loose])
    return pooled(task, replace(state, catalogue=catalogue, ledger=ledger), seen[loose[:0]])
