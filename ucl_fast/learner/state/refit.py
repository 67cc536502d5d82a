"""Brings the head and the exemplars in line with the ledger, after rows have come or gone."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.ledger import COPY, HELD_OUT, USED, Ledger, places_by_label
from ucl_fast.learner.state.memory import ExemplarMemory
from ucl_fast.learner.state.state import Reference, State
from ucl_fast.models.network import Network
from ucl_fast.models.prototypes import PrototypeHead, add_rows, refit_tasks
from ucl_fast.ops.herd import herd_by_class
from ucl_fast.training.ranks import Ranks

_SLIGHT = 0.05  # the share of a class's rows or exemplars that may change with no new herding
_QUICK_HERDING = 2_000_000  # rows times picks, up to which a class is always herded anew
_QUICK_REFIT = 1_000_000  # values in all rows, up to which a head is always fitted anew
_NONE = np.empty(0, np.int64)


def quota_of(settings: Settings, n_classes: int) -> int:
    return ExemplarMemory(settings.capacity(n_classes)).quota(n_classes)


def picks(features: Tensor, labels: np.ndarray, quota: int, ranks: Ranks) -> np.ndarray:
    """Each row's turn in its class's herding, or -1."""
    turns = np.full(len(labels), -1)
    if len(labels):
        ids = torch.from_numpy(labels).to(features.device)
        for index in herd_by_class(features, ids, quota).values():
            turns[index.numpy(force=True)] = np.arange(len(index))
    return ranks.agree(torch.from_numpy(turns).to(features.device)).numpy(force=True)


def trimmed(ledger: Ledger, quota: int) -> Ledger:
    return ledger.marked(np.flatnonzero(ledger.ranks >= quota))


def herded(
    ledger: Ledger, before: Ledger, quota: int, device: torch.device, ranks: Ranks
) -> Ledger:
    """Gives exemplars to each class of features that has changed, or that is short of its quota.

    Args:
        before: The ledger without the change. Its rows have the same places in `ledger`.
    """
    was_used = np.zeros(len(ledger.roles), bool)
    was_used[: len(before.roles)] = before.roles == USED
    is_used = ledger.roles == USED
    rows, anew = np.flatnonzero((is_used | was_used) & (ledger.labels >= 0)), [_NONE]
    for places in (rows[own] for own in places_by_label(ledger.labels[rows]).values()):
        n_changed, used = (is_used[places] != was_used[places]).sum(), places[is_used[places]]
        due, n_held = min(len(used), quota), (ledger.ranks[used] >= 0).sum()
        if not n_changed and n_held >= due:
            continue
        is_slight = max(n_changed / len(places), 1 - n_held / max(1, due)) <= _SLIGHT
        if is_slight and len(used) * due > _QUICK_HERDING:
            ledger = _sampled(ledger, used, ~was_used[used], due)
        else:
            anew.append(used)
    places = np.sort(np.concatenate(anew))
    turns = picks(ledger.values(places).to(device), ledger.labels[places], quota, ranks)
    return trimmed(ledger.marked(places, ranks=turns), quota)


def _sampled(ledger: Ledger, used: np.ndarray, is_new: np.ndarray, quota: int) -> Ledger:
    """Keeps a class's exemplars, and lets in new rows as reservoir sampling does.

    Each new row so has the chance of any other to be an exemplar. Its id, a hash, is its draw.
    """
    old = used[~is_new]
    order = old[np.lexsort((ledger.keys[old], ledger.ranks[old], ledger.ranks[old] < 0))].tolist()
    for place in used[is_new].tolist():
        order.append(place)
        turn = ledger.keys[place] % len(order)
        order[turn], order[-1] = place, order[turn]
    turns = np.arange(len(order))
    return ledger.marked(np.array(order), ranks=np.where(turns < quota, turns, -1))


def add_to_head(model: Network, catalogue: Catalogue, ledger: Ledger, before: Ledger) -> bool:
    """Updates a prototype head for the rows that known classes have gained, if a refit is slow.

    Returns:
        False, with the head as it was, if it needs a refit: the rows are few, or some have gone.
    """
    head, device = model.head, model.encoder.mean.device
    assert isinstance(head, PrototypeHead)
    had, width = before.places(catalogue.learned, USED), head.weight.shape[1]
    is_slow = len(had) > 10 * width and len(had) * width > _QUICK_REFIT
    if not is_slow or (ledger.roles[had] != USED).any():
        return False
    places = np.setdiff1d(ledger.places(np.unique(before.labels[had]), USED), had, True)
    if len(places):
        old, new = (catalogue.indices(torch.from_numpy(ledger.labels[p])) for p in (had, places))
        counts = old.bincount(minlength=len(catalogue.learned))
        add_rows(head, ledger.values(places).to(device), new.to(device), counts.to(device))
    return True


def refit(model: Network, catalogue: Catalogue, ledger: Ledger, changed: np.ndarray) -> None:
    """A prototype head's metric from the ledger's features, and the means of these classes."""
    head, device = model.head, model.encoder.mean.device
    assert isinstance(head, PrototypeHead)

    def rows_of(classes: np.ndarray) -> tuple[Tensor, Tensor]:
        places = ledger.places(classes, USED)
        ids = torch.from_numpy(ledger.labels[places]).to(device)
        return ledger.values(places).to(device), catalogue.indices(ids)

    tasks = np.split(np.array(catalogue.learned), np.cumsum(head.task_sizes)[:-1])
    moved = torch.from_numpy(np.isin(catalogue.learned, changed)).to(device)
    refit_tasks(head, map(rows_of, tasks), moved)


def with_a_used_row(ledger: Ledger, classes: np.ndarray) -> Ledger:
    """A class that is left with only held-out rows and copies gets those to stand for it."""
    bare = np.setdiff1d(classes, ledger.labels[ledger.places(classes, USED)])
    places = ledger.places(bare, HELD_OUT, COPY)
    return ledger.marked(places, role=USED) if len(places) else ledger


def emptied(ledger: Ledger, classes: np.ndarray) -> np.ndarray:
    """Those of the classes that have no row."""
    return np.setdiff1d(classes[classes >= 0], ledger.labels[ledger.alive])


@torch.inference_mode(False)
def forgotten(
    settings: Settings, state: State, places: np.ndarray, dropped: np.ndarray, ranks: Ranks
) -> State:
    """Without these rows, the logits that were learned with these ids, and those left rowless."""
    old, device = state.catalogue, state.held_out.device
    places = np.union1d(places, state.ledger.places(dropped))
    changed = np.unique(state.ledger.labels[places])
    ledger = state.ledger.without(places)
    if not len(dropped) and not (changed >= 0).any():
        return replace(state, ledger=ledger.compacted())
    ledger = with_a_used_row(ledger, changed[changed >= 0])
    kept = ~np.isin(old.learned, np.union1d(dropped, emptied(ledger, changed)))
    if not kept.any():
        raise ValueError("that would drop every class; make a new learner")
    catalogue, model = old.only(kept), Network(state.model.encoder, copy.deepcopy(state.model.head))
    model.head.keep(torch.from_numpy(kept).to(device))
    reference, is_whole = None, settings.has_prototypes(model.head)
    if state.keeps_features:
        quota = quota_of(settings, len(catalogue.learned))
        ledger = herded(ledger, state.ledger, quota, device, ranks)
    else:
        features, ids, keys = state.reference
        stays = np.isin(ids.numpy(force=True), catalogue.learned)
        stays &= np.isin(keys, ledger.keys[ledger.alive]) | ~np.isin(
            keys, state.ledger.keys[places]
        )
        mask = torch.from_numpy(stays).to(device)
        reference = Reference(features[mask], ids[mask], keys[stays])
        if isinstance(model.head, PrototypeHead) and stays.any():
            model.head.refit(reference.features, catalogue.indices(reference.ids))
    if is_whole:
        refit(model, catalogue, ledger, changed)
    return State.of(
        settings, model, state.framing, catalogue, ledger.compacted(), reference, is_whole
    )
