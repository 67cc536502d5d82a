"""Cross-validation shows how a learner treats known rows that it was not fitted on.

A learner with a frozen backbone is fitted on all its rows. A *fold* is that learner fitted again
without some of them, which it holds out. A learner that trains cannot be fitted again cheaply, so
it holds rows out for good, and is its own only fold.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from ucl_fast.learner.state.ledger import HELD_OUT, NO_PLACES, USED
from ucl_fast.learner.state.refit import refit_head
from ucl_fast.learner.state.state import Reference, State
from ucl_fast.models.network import Network

# With this many scores, the share of false alarms at 5% has a standard deviation of half a point.
# Further folds are not fitted, so the cost stays linear in the rows.
ENOUGH_ROWS = 2000
# A fold has fewer rows to learn from, which makes its held-out rows look a little too novel. That
# matters only where the rows are few, and there more folds cost little.
_FOLDS, _FOLDS_IF_FEW, _FEW_ROWS = 10, 30, 500
# A class gives a fold at most this many rows, or its share of `ENOUGH_ROWS` if that is more, so
# that one huge class does not set the threshold for all.
_MAX_ROWS_OF_A_CLASS = 50
_PROBE_ROWS = 20


def plan_folds(state: State, n_folds: int | None = None) -> list[np.ndarray]:
    """Returns the ledger's places that each fold of a cross-validated state holds out."""
    folds = _deal_rows(state, n_folds)
    return folds[: np.searchsorted(np.cumsum([*map(len, folds)]), ENOUGH_ROWS) + 1]


def plan_probe(state: State, n_folds: int | None) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the places of a few rows, and those of a fold that has none of them.

    Scoring the few with and without that fold shows how its absence moves a detector's scores. The
    result is None if the rows are too few.
    """
    first, *others = _deal_rows(state, n_folds) or [NO_PLACES]
    places = np.concatenate([NO_PLACES, *others])
    if len(places) < 2 * _PROBE_ROWS:
        return None
    return places[np.argsort(state.ledger.keys[places])[:_PROBE_ROWS]], first


def _deal_rows(state: State, n_folds: int | None) -> list[np.ndarray]:
    """Returns the places of all folds.

    Each class is dealt evenly over the folds, in the order of its rows' ids. Those are hashes, so
    the folds depend on no seed. A class of one row is never held out. Nor are the discovered
    classes while most rows have labels, since a proposal lacks the odd rows of its class.
    """
    ledger = state.ledger
    places = ledger.places(state.catalogue.learned, USED)
    is_labelled = ~np.isin(ledger.labels[places], state.catalogue.discovered)
    if 2 * is_labelled.sum() > len(places):
        places = places[is_labelled]
    places = places[np.lexsort((ledger.keys[places], ledger.labels[places]))]
    _, firsts, sizes = np.unique(ledger.labels[places], return_index=True, return_counts=True)
    n_folds = n_folds or (_FOLDS_IF_FEW if len(places) < _FEW_ROWS else _FOLDS)
    limit = n_folds * max(_MAX_ROWS_OF_A_CLASS, ENOUGH_ROWS // max(1, len(sizes)))
    position_in_class = np.arange(len(places)) - firsts.repeat(sizes)
    places = places[(sizes.repeat(sizes) > 1) & (position_in_class < limit)]
    return [places[first::n_folds] for first in range(min(n_folds, len(places)))]


def count_held_out(state: State) -> int:
    """Returns how many rows the state's folds hold out in all."""
    return sum(map(len, plan_folds(state))) if state.is_cross_validated else len(state.held_out)


def iterate_folds(
    state: State, *, n_folds: int | None = None, refits_head: bool = True
) -> Iterator[State]:
    """Yields states that have `held_out` rows, and were fitted on none of them.

    Args:
        n_folds: How many parts a cross-validated state's rows are dealt into.
        refits_head: False leaves the head as it is, for a caller that reads only features.
    """
    if state.is_cross_validated:
        yield from (hold_out(state, places, refits_head) for places in plan_folds(state, n_folds))
    elif len(state.held_out):
        yield state


@torch.inference_mode(False)
def hold_out(state: State, places: np.ndarray, refits_head: bool = True) -> State:
    """Returns the state as if the rows at these places had been held out."""
    ledger, model, device = state.ledger, state.model, state.held_out.device
    keys, classes = ledger.keys[places], list(state.catalogue.learned)
    if refits_head:
        model = Network(model.encoder, copy.deepcopy(model.head))
        refit_head(model, state.catalogue, ledger.without(places), np.array(classes))
    stays = ~np.isin(state.reference.keys, keys)
    mask = torch.from_numpy(stays).to(device)
    features, ids = state.reference.features[mask], state.reference.ids[mask]
    is_exemplar = ~np.isin(ledger.keys[ledger.exemplars(classes)], keys)
    exemplars = torch.from_numpy(is_exemplar).to(device)
    memory = state.memory
    if not is_exemplar.all():
        memory = memory.holding(memory.images[exemplars], memory.labels[exemplars], classes)
    return replace(
        state,
        model=model,
        ledger=ledger.with_marks(places, role=HELD_OUT),
        memory=memory,
        held_out=ledger.values(places).to(device),
        held_out_ids=torch.from_numpy(ledger.labels[places]).to(device),
        reference=Reference(features, ids, state.reference.keys[stays]),
        knowledge=replace(
            state.knowledge,
            features=features,
            labels=state.knowledge.labels[mask],
            logits=model.head,
        ),
    )
