"""These functions update the head and the exemplars after the ledger has gained or lost rows."""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ucl_fast.learner.settings import Settings
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.ledger import COPY, HELD_OUT, NO_PLACES, USED, Ledger, places_by_label
from ucl_fast.learner.state.memory import ExemplarMemory
from ucl_fast.learner.state.state import Reference, State
from ucl_fast.models.network import Network
from ucl_fast.models.prototypes import PrototypeHead, add_rows, refit_tasks
from ucl_fast.ops.herd import herd_by_class
from ucl_fast.training.ranks import Ranks

# A large class keeps its exemplars if at most this share of its rows or exemplars has changed.
_SMALL_CHANGE = 0.05
# Up to this product of rows and exemplars, herding is cheap, and a changed class is always herded.
_CHEAP_HERDING = 2_000_000
# Up to this many values in all rows, a prototype head is fitted from scratch and not updated.
_CHEAP_REFIT = 1_000_000


def compute_quota(settings: Settings, n_classes: int) -> int:
    """Returns how many exemplars each class may keep. Raises a ValueError if one would get none.

    A memory of 0 is allowed, and gives a quota of 0.
    """
    return ExemplarMemory(settings.capacity(n_classes)).quota(n_classes)


def rank_by_herding(features: Tensor, labels: np.ndarray, quota: int, ranks: Ranks) -> np.ndarray:
    """Herds each class, and returns each row's rank among its class's exemplars, or -1."""
    order = np.full(len(labels), -1)
    if len(labels):
        ids = torch.from_numpy(labels).to(features.device)
        for index in herd_by_class(features, ids, quota).values():
            order[index.numpy(force=True)] = np.arange(len(index))
    return ranks.agree(torch.from_numpy(order).to(features.device)).numpy(force=True)


def trim_exemplars(ledger: Ledger, quota: int) -> Ledger:
    """Returns the ledger with at most `quota` exemplars in each class. The earliest picks stay."""
    return ledger.with_marks(np.flatnonzero(ledger.ranks >= quota))


def select_exemplars(
    ledger: Ledger, before: Ledger, quota: int, device: torch.device, ranks: Ranks
) -> Ledger:
    """Returns the ledger with new exemplars for each class that changed or is short of its quota.

    The ledger's rows must be features. A large class that changed little is not herded again.

    Args:
        before: The ledger before the change. Its rows have the same places in `ledger`.
    """
    was_used = np.zeros(len(ledger.roles), bool)
    was_used[: len(before.roles)] = before.roles == USED
    is_used = ledger.roles == USED
    candidates = np.flatnonzero((is_used | was_used) & (ledger.labels >= 0))
    to_herd = [NO_PLACES]
    for index in places_by_label(ledger.labels[candidates]).values():
        places = candidates[index]
        used = places[is_used[places]]
        n_changed = (is_used[places] != was_used[places]).sum()
        n_wanted, n_held = min(len(used), quota), (ledger.ranks[used] >= 0).sum()
        if not n_changed and n_held >= n_wanted:
            continue
        changed_share = max(n_changed / len(places), 1 - n_held / max(1, n_wanted))
        if changed_share <= _SMALL_CHANGE and len(used) * n_wanted > _CHEAP_HERDING:
            ledger = _sample_exemplars(ledger, used, ~was_used[used], n_wanted)
        else:
            to_herd.append(used)
    places = np.sort(np.concatenate(to_herd))
    order = rank_by_herding(ledger.values(places).to(device), ledger.labels[places], quota, ranks)
    return trim_exemplars(ledger.with_marks(places, ranks=order), quota)


def _sample_exemplars(ledger: Ledger, used: np.ndarray, is_new: np.ndarray, quota: int) -> Ledger:
    """Returns the ledger with one class's new rows mixed into its exemplars by reservoir sampling.

    Each new row has the same chance as any other to be an exemplar. Its id is a hash, and serves as
    its random number.
    """
    old = used[~is_new]
    order = old[np.lexsort((ledger.keys[old], ledger.ranks[old], ledger.ranks[old] < 0))].tolist()
    for place in used[is_new].tolist():
        order.append(place)
        slot = ledger.keys[place] % len(order)
        order[slot], order[-1] = place, order[slot]
    ranks = np.arange(len(order))
    return ledger.with_marks(np.array(order), ranks=np.where(ranks < quota, ranks, -1))


def add_to_head(model: Network, catalogue: Catalogue, ledger: Ledger, before: Ledger) -> bool:
    """Updates a prototype head in place for the rows that known classes have gained.

    The result differs from a full refit only in rounding.

    Returns:
        False if the head was left alone and needs `refit_head`. That is so if a refit is cheap, or
        if some rows have gone.
    """
    head, device = model.head, model.encoder.mean.device
    assert isinstance(head, PrototypeHead)
    old_places, width = before.places(catalogue.learned, USED), head.weight.shape[1]
    is_slow = len(old_places) > 10 * width and len(old_places) * width > _CHEAP_REFIT
    if not is_slow or (ledger.roles[old_places] != USED).any():
        return False
    new_places = np.setdiff1d(
        ledger.places(np.unique(before.labels[old_places]), USED), old_places, True
    )
    if len(new_places):
        old = catalogue.indices(torch.from_numpy(ledger.labels[old_places]))
        new = catalogue.indices(torch.from_numpy(ledger.labels[new_places]))
        counts = old.bincount(minlength=len(catalogue.learned))
        add_rows(head, ledger.values(new_places).to(device), new.to(device), counts.to(device))
    return True


def refit_head(model: Network, catalogue: Catalogue, ledger: Ledger, changed: np.ndarray) -> None:
    """Refits a prototype head in place: its metric, and the means of the `changed` classes."""
    head, device = model.head, model.encoder.mean.device
    assert isinstance(head, PrototypeHead)

    def rows_of(classes: np.ndarray) -> tuple[Tensor, Tensor]:
        places = ledger.places(classes, USED)
        ids = torch.from_numpy(ledger.labels[places]).to(device)
        return ledger.values(places).to(device), catalogue.indices(ids)

    tasks = np.split(np.array(catalogue.learned), np.cumsum(head.task_sizes)[:-1])
    is_changed = torch.from_numpy(np.isin(catalogue.learned, changed)).to(device)
    refit_tasks(head, map(rows_of, tasks), is_changed)


def ensure_used_rows(ledger: Ledger, classes: np.ndarray) -> Ledger:
    """Returns the ledger in which each of these classes that has rows has one to be fitted on.

    If a class has only held-out rows and copies left, all of those get the role USED.
    """
    lacking = np.setdiff1d(classes, ledger.labels[ledger.places(classes, USED)])
    places = ledger.places(lacking, HELD_OUT, COPY)
    return ledger.with_marks(places, role=USED) if len(places) else ledger


def use_held_out_rows(ledger: Ledger) -> tuple[Ledger, np.ndarray]:
    """Returns the ledger with no row held out, and the classes that so gained rows to be fitted on.

    Only a frozen backbone's learner of an earlier format has any to give.
    """
    places = np.flatnonzero(ledger.roles == HELD_OUT)
    used = ledger.with_marks(places, role=USED) if len(places) else ledger
    return used, np.unique(ledger.labels[places])


def find_empty_classes(ledger: Ledger, classes: np.ndarray) -> np.ndarray:
    """Returns those of the classes that have no row left."""
    return np.setdiff1d(classes[classes >= 0], ledger.labels[ledger.alive])


@torch.inference_mode(False)
def remove_rows(
    settings: Settings, state: State, places: np.ndarray, dropped: np.ndarray, ranks: Ranks
) -> State:
    """Returns the state without the given rows and classes, or any class that is left with no rows.

    Args:
        places: The places of the rows to remove.
        dropped: The classes to remove with all their rows, by their ids in `Catalogue.learned`.

    Raises:
        ValueError: If no class would be left.
    """
    device = state.held_out.device
    places = np.union1d(places, state.ledger.places(dropped))
    changed = np.unique(state.ledger.labels[places])
    ledger = state.ledger.without(places)
    if not len(dropped) and not (changed >= 0).any():
        return replace(state, ledger=ledger.compacted())
    ledger = ensure_used_rows(ledger, changed[changed >= 0])
    gone = np.union1d(dropped, find_empty_classes(ledger, changed))
    is_kept = ~np.isin(state.catalogue.learned, gone)
    if not is_kept.any():
        raise ValueError("that would drop every class; make a new learner")
    catalogue = state.catalogue.keep_logits(is_kept)
    model = Network(state.model.encoder, copy.deepcopy(state.model.head))
    model.head.keep(torch.from_numpy(is_kept).to(device))
    reference, is_whole = None, settings.has_prototypes(model.head)
    if is_whole:
        ledger, gained = use_held_out_rows(ledger)
        changed = np.union1d(changed, gained)
    if state.keeps_features:
        quota = compute_quota(settings, len(catalogue.learned))
        ledger = select_exemplars(ledger, state.ledger, quota, device, ranks)
    else:
        features, ids, keys = state.reference
        is_still_held = np.isin(keys, ledger.keys[ledger.alive])
        is_removed = np.isin(keys, state.ledger.keys[places]) & ~is_still_held
        stays = np.isin(ids.numpy(force=True), catalogue.learned) & ~is_removed
        mask = torch.from_numpy(stays).to(device)
        reference = Reference(features[mask], ids[mask], keys[stays])
        if isinstance(model.head, PrototypeHead) and stays.any():
            model.head.refit(reference.features, catalogue.indices(reference.ids))
    if is_whole:
        refit_head(model, catalogue, ledger, changed)
    return State.build(
        settings,
        model,
        state.framing,
        catalogue,
        ledger.compacted(),
        reference,
        is_whole,
        state.exemplar_fields,
        fresh=state.fresh,
    )
