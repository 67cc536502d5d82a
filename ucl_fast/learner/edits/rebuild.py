"""These functions carry a learner's settings and rows over to a new one, for `Learner.rebuilt`."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ucl_fast.data.base import shorten_list
from ucl_fast.data.items import ItemsSource
from ucl_fast.data.progress import Progress, stage_progress
from ucl_fast.learner.edits.pool import add_to_pool
from ucl_fast.learner.engine import Engine, Outcome
from ucl_fast.learner.settings import Settings, make_settings
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.fresh_rows import NO_FRESH_ROWS
from ucl_fast.learner.state.ledger import NO_PLACES, KeyedRows, Ledger, hash_rows
from ucl_fast.learner.state.state import State, read_keyed
from ucl_fast.learner.tasks import Task, make_blank_state
from ucl_fast.models.network import ContiguousInput, Network
from ucl_fast.ops.devices import no_autocast
from ucl_fast.ops.inputs import InputWarning

_FILES_PER_BATCH = 64


def inherit_arguments(
    engine: Engine, state: State, changes: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the new learner's arguments: those of the old one, updated with `changes`.

    An argument that was at its default is left out, so that it follows the new backbone and method.

    Args:
        defaults: The default of each of `Learner`'s arguments.
    """
    old = engine.settings
    arguments = {field.name: getattr(old, field.name) for field in dataclasses.fields(old)}
    arguments |= dataclasses.asdict(arguments.pop("training"))
    arguments |= {"device": engine.device, "process_group": engine.ranks.group}
    for name in _find_default_arguments(old, defaults):
        del arguments[name]
    if "method" in arguments and "method" not in changes:
        arguments["method"] = engine.method_state.untrained()
    if isinstance(old.backbone, nn.Module) and old.keeps_features:
        # After `load`, only the learner's own copy of the module has the saved weights.
        wrapper = state.model.encoder.backbone
        assert isinstance(wrapper, ContiguousInput)
        arguments["backbone"] = wrapper.module
    return {**arguments, **changes}


def _find_default_arguments(settings: Settings, defaults: Mapping[str, Any]) -> list[str]:
    """Returns the names of the settings whose default depends on others, and that are at it."""
    for_backbone = make_settings({**defaults, "backbone": settings.backbone})
    usual = make_settings({**defaults, "backbone": settings.backbone, "method": settings.method})
    parts = "clusterer", "detector", "augment"
    names = [name for name in parts if getattr(settings, name) == getattr(usual, name)]
    if settings.method == for_backbone.method:
        names.append("method")
    if (settings.memory, settings.memory_per_class) == (usual.memory, usual.memory_per_class):
        names += ["memory", "memory_per_class"]
    if settings.training.first_epochs == settings.training.epochs:
        names.append("first_epochs")
    return names


def relearn(
    engine: Engine,
    old_settings: Settings,
    old: State,
    changes: Mapping[str, Any],
    progress: Progress | None,
) -> None:
    """Has a new engine learn all the rows of the state `old` as one task, with no undo step.

    Args:
        changes: The arguments that the user gave for the new learner.
    """
    settings, device = engine.settings, engine.device
    _check_compatible(settings, old_settings, old)
    engine.check_room(len(old.catalogue.learned))
    places = np.flatnonzero(old.ledger.alive)
    reading_share = 0.2 if settings.method.trains else 1.0  # The rest of the progress is training.
    with no_autocast(device), torch.inference_mode(False):
        if _has_same_features(old_settings, settings, changes):
            blank, fresh = _reuse_encoder(settings, old, device), old.fresh
            batch = old.ledger.keyed(places, are_features=True)
        else:
            fresh = NO_FRESH_ROWS  # They have no files, and so cannot get the new features.
            places = _keep_readable(old, places, stage_progress(progress, 0, 0.1))
            files = old.ledger.files[places]
            in_classes = ItemsSource(files[old.ledger.labels[places] >= 0].tolist())
            blank = make_blank_state(settings, in_classes, device)
            reading = stage_progress(progress, 0.1, reading_share)
            batch = read_keyed(ItemsSource(files.tolist()), blank, reading, engine.ranks)
        task = Task(
            settings=settings,
            before=blank,
            device=device,
            ranks=engine.ranks,
            progress=stage_progress(progress, reading_share, 1),
            method_state=engine.method_state,
        )

        def learn() -> Outcome:
            return Outcome(replace(_learn_old_rows(task, old, places, batch), fresh=fresh), None)

        engine.change(learn)
    if len(old.fresh) > len(fresh):
        message = "the new learner's threshold is set on its learned images; calibrate it again"
        warnings.warn(message, InputWarning, stacklevel=3)
    if progress:
        progress(1000, 1000)


def _check_compatible(settings: Settings, old_settings: Settings, old: State) -> None:
    """Raises a ValueError if a learner with these settings cannot take the old rows and classes."""
    if (old.framing is None) != (settings.backbone is None):
        had, given = ("embeddings", "a") if old.framing is None else ("images", "no")
        raise ValueError(f"this learner holds {had}, so it cannot be rebuilt with {given} backbone")
    if settings.class_names != old_settings.class_names:
        raise ValueError(
            "a classifier's classes have the first ids, so a rebuilt learner keeps class_names, "
            "and cannot gain or lose a classifier; make a new learner"
        )


def _has_same_features(old: Settings, new: Settings, changes: Mapping[str, Any]) -> bool:
    """Returns whether the stored features serve the new learner, so that no file is needed."""
    same_framing = (new.image_size, new.value_range) == (old.image_size, old.value_range)
    same_backbone = "backbone" not in changes or changes["backbone"] == old.backbone
    return old.keeps_features and new.keeps_features and same_backbone and same_framing


def _reuse_encoder(settings: Settings, old: State, device: torch.device) -> State:
    """Returns a state with no classes, whose encoder is a copy of the old one."""
    model = Network(copy.deepcopy(old.model.encoder), settings.method.make_head())
    model.to(device).eval()
    return State.build(
        settings, model, old.framing, Catalogue(), Ledger(), reference=None, is_whole=True
    )


def _keep_readable(state: State, places: np.ndarray, progress: Progress) -> np.ndarray:
    """Returns the places of the rows whose files still hold the same image, and warns of the rest.

    Raises:
        ValueError: If a class would be left with no row.
    """
    ledger = state.ledger
    files, keys = ledger.files[places], ledger.keys[places]
    has_file, current = files.astype(bool), np.full(len(places), -1)
    rows = np.flatnonzero(has_file)
    for start in range(0, len(rows), _FILES_PER_BATCH):
        part = rows[start : start + _FILES_PER_BATCH]
        current[part] = _hash_files(state, files[part].tolist())
        progress(start + len(part), len(rows))
    if (is_good := current == keys).all():
        return places
    losses = {
        "rows have no file": [f"row {key}" for key in keys[~has_file]],
        "files are gone or unreadable": files[has_file & (current < 0)].tolist(),
        "files have changed": files[(current >= 0) & ~is_good].tolist(),
    }
    counts = (
        f"{len(items)} {what} ({shorten_list(items)})" for what, items in losses.items() if items
    )
    summary = "; ".join(counts)
    surviving = state.catalogue.answers_of(ledger.labels[places[is_good]])
    if empty := np.setdiff1d(state.catalogue.answers, surviving).tolist():
        names = dict(state.catalogue.names)
        listed = shorten_list([names.get(label, str(label)) for label in empty], 10)
        raise ValueError(
            f"the classes {listed} would have no image: "
            f"{summary}. Put the files back, learn those classes from files, or drop them"
        )
    warnings.warn(f"the new learner lacks some rows: {summary}", InputWarning, stacklevel=4)
    return places[is_good]


def _hash_files(state: State, files: list[str]) -> list[int]:
    """Returns the row id that each file has now under this state's framing, or -1 if unreadable."""
    framing = state.framing and replace(state.framing, is_strict=False)
    try:
        keys: list[int] = hash_rows(ItemsSource(files).read(slice(None), framing)).tolist()
    except ValueError:
        return [-1] if len(files) == 1 else [_hash_files(state, [file])[0] for file in files]
    return keys


def _learn_old_rows(task: Task, old: State, places: np.ndarray, batch: KeyedRows) -> State:
    """Returns a state with the old state's classes, merges, names and pool.

    Args:
        places: The rows' places in the old ledger.
        batch: The same rows, as the new learner stores them.
    """
    labels, batches = old.ledger.labels[places], old.ledger.batches[places]
    in_class = labels >= 0
    state = task.learn(batch[in_class], torch.from_numpy(labels[in_class]).to(task.device), {})
    # One logit of a merged class may have lost its rows.
    catalogue = old.catalogue.keep_logits(np.isin(old.catalogue.learned, state.catalogue.learned))
    answers = catalogue.answers_of(np.array(state.catalogue.learned)).tolist()
    catalogue = replace(catalogue, learned=state.catalogue.learned, answers=tuple(answers))
    # Images that differed may get one id under the new framing. A class's label then wins over
    # rejected and junk, and those win over the pool.
    order = np.lexsort((labels, labels < 0))
    distinct = np.sort(order[np.unique(batch.keys[order], return_index=True)[1]])
    classless = distinct[labels[distinct] < 0]
    ledger = state.ledger.with_rows(batch[classless], labels[classless], batches[classless])
    # Adding no rows to the pool trims it to its new size.
    return add_to_pool(task, replace(state, catalogue=catalogue, ledger=ledger), batch[NO_PLACES])
