"""Splits a batch, with the pool beside it, into known classes, new classes and outliers."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.base import Source, some
from ucl_fast.data.rows import Progress, Rows, between
from ucl_fast.discovery.proposals import Biases, Evidence, propose
from ucl_fast.discovery.search import Search, search
from ucl_fast.discovery.watch import Found
from ucl_fast.learner.edits.relabel import held_rows
from ucl_fast.learner.novelty.scoring import Scorer, passes
from ucl_fast.learner.state.ledger import (
    JUNK,
    POOL,
    REJECTED,
    Index,
    Keyed,
    file_array,
    joined,
    keys_of,
)
from ucl_fast.learner.state.state import State, read_keyed
from ucl_fast.models.network import Outputs
from ucl_fast.models.prototypes import PrototypeHead
from ucl_fast.ops.inputs import Array, as_tensor, unit_rows
from ucl_fast.training.ranks import ALONE, Ranks

_FULL = 0.9  # of the pool's size, since a class that is learned leaves a gap in a full pool


@dataclass(frozen=True)
class Group:
    """Rows that belong together: a proposed class, or one on the watch list."""

    rows: list[int] = field(repr=False)
    """The ids of its rows, from the batch and the pool, the most typical first."""
    nearest_known: int
    """The known class that takes most of its rows now."""
    reason: str = ""
    """Why it is not proposed, if it is not."""
    confidence: float = 0.0
    """For a proposal, the share of its rows' neighbours that are its own rows, beyond chance."""


@dataclass(frozen=True, eq=False)
class Discovery:
    """What `Learner.discover` found in a batch and the pool. `Learner.accept` learns from it.

    `accept` honours changes to `labels` and `corrections`, and refuses changes to the groups.
    """

    labels: Array = field(repr=False)
    """Each row's id: a known class's, a proposed one's, or -1 for an outlier in no group."""
    is_novel: Array = field(repr=False)
    """True for the rows of proposed classes and for the outliers."""
    scores: Array = field(repr=False)
    """Each row's outlier score."""
    new_classes: list[int]
    """The proposed ids, the most confident class first, and of equal ones the largest."""
    members: dict[int, list[int]] = field(repr=False)
    """Each proposed class's rows in the batch, the most typical first."""
    nearest_known: dict[int, int]
    """For each proposed class, the known one that takes most of its rows now."""
    files: list[str] | None = field(repr=False)
    """Each row's file, if the batch was a folder."""
    _rows: Keyed = field(repr=False)  # the batch's
    _fingerprint: str = field(repr=False)
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64), repr=False)
    """Each row's id, as in `Learner.records`."""
    p_values: Array = field(default=None, repr=False)
    """For each row, the share of known images that look at least as novel."""
    runners_up: Array = field(default=None, repr=False)
    """Each row's second nearest known class, or -1."""
    groups: dict[int, Group] = field(default_factory=dict, repr=False)
    """The proposed classes, with their rows from the pool."""
    watch: list[Group] = field(default_factory=list, repr=False)
    """Groups that are too small or too weak to propose."""
    paths: dict[int, str] = field(default_factory=dict, repr=False)
    """The whole path of each row id that has a file."""
    copies: dict[int, int] = field(default_factory=dict, repr=False)
    """For the id of each near-copy, the id of the row that it counts with."""
    corrections: dict[int, int | str] = field(default_factory=dict, repr=False)
    """A place for your own labels, by row id."""
    token: str = field(default="", repr=False)
    """Tells this discovery from others."""
    fineness: float = 0.0
    """How much finer than the known classes the proposed ones were asked to be."""
    _search: dict[str, Tensor] = field(default_factory=dict, repr=False)  # for `regrouped`
    _earlier: Keyed | None = field(default=None, repr=False)  # the pool's rows
    _labels: np.ndarray | None = field(default=None, repr=False)  # as they were proposed
    _erased: tuple[int, ...] = field(default=(), repr=False)  # rows that were removed since
    _n_changes: int = field(default=0, repr=False)  # that the learner had had

    @property
    def confidence(self) -> dict[int, float]:
        """Of each proposed class, from 0 to 1. Classes with a higher one tend to be purer."""
        return {label: group.confidence for label, group in self.groups.items()}


def completed(found: Discovery, labels: np.ndarray, earlier: Keyed) -> Discovery:
    """With the fields that follow from the others."""
    paths = {
        key: file
        for part in (earlier, found._rows)
        if any(part.files)
        for key, file in zip(part.keys.tolist(), part.files, strict=True)
        if file
    }
    found = replace(found, paths=paths, _earlier=earlier, _labels=labels.copy())
    return replace(found, token=token_of(found))


def token_of(found: Discovery) -> str:
    """A hash of all that `accept` relies on, but for what may be edited."""
    lists = [found.new_classes, [*found.members], [*found.groups], *found.members.values()]
    lists += [group.rows for group in (*found.groups.values(), *found.watch)]
    arrays = [found.rows, found._labels, as_tensor(found.is_novel, "is_novel").cpu(), *lists]
    digest = hashlib.sha256(found._fingerprint.encode())
    for values in arrays:
        digest.update(np.asarray(values, np.int64).tobytes() + b";")
    return digest.hexdigest()[:32]


def is_current(found: Discovery, state: State) -> bool:
    return state.accepted == found.token or found._fingerprint == state.fingerprint()


def is_pending(found: Discovery, state: State) -> bool:
    return state.accepted != found.token and is_current(found, state)


def batch_rows(found: Discovery) -> Keyed:
    """Returns the batch's rows, but for those that the user has removed since."""
    return found._rows[~np.isin(found._rows.keys, found._erased)]


def gone_rows(found: Discovery, state: State) -> np.ndarray:
    """Returns the ids of the rows that were removed since, and have not come again."""
    erased = np.array(found._erased, np.int64)
    return erased[state.ledger.find(erased) < 0]


def keyed_rows(found: Discovery, state: State, keys: np.ndarray) -> Keyed:
    """Rows of the batch, of a group or of the ledger, in this order."""
    parts, places, left = [], [], np.arange(len(keys))
    for held in (found._rows, found._earlier):
        assert held is not None
        index = np.where(np.isin(keys[left], found._erased), -1, Index(held.keys)(keys[left]))
        parts.append(held[index[index >= 0]])
        places.append(left[index >= 0])
        left = left[index < 0]
    if missing := keys[left][state.ledger.find(keys[left]) < 0].tolist():
        raise ValueError(
            f"neither the discovery nor the learner holds the rows {some([*map(str, missing)])}; "
            "if an earlier version made the discovery, discover again"
        )
    if len(left):
        parts.append(held_rows(state, keys[left]))
    order = np.concatenate([*places, left])
    rows = Keyed.join(parts)
    return rows if (np.diff(order) > 0).all() else rows[order.argsort()]


def rows_of(found: Discovery, state: State, keys: Sequence[int] | np.ndarray) -> Rows:
    return state.stored(keyed_rows(found, state, np.asarray(keys, np.int64)).rows.values)


class _Unlearned(PrototypeHead):
    def embed(self, features: Tensor) -> Tensor:
        return unit_rows(features.float())


def metric(state: State) -> PrototypeHead:
    if not state.catalogue.learned:
        return _Unlearned()
    if isinstance(head := state.model.head, PrototypeHead):
        return head
    head, knowledge = PrototypeHead(), state.knowledge
    head.grow(knowledge.features, knowledge.labels, torch.Generator())
    return head


@dataclass
class _Looked:
    """A batch and then the pool's other rows, and what the model makes of each."""

    batch: Keyed
    earlier: Keyed
    features: Tensor
    predicted: Tensor
    runners_up: Tensor
    scores: Tensor


def _look(scorer: Scorer, source: Source, progress: Progress, ranks: Ranks) -> _Looked:
    state, n, ledger = scorer.state, len(source), scorer.state.ledger
    loose = ledger.places([POOL, JUNK, REJECTED])
    known = state.knowledge.features
    features, done = known.new_empty(n + len(loose), known.shape[1]), 0
    parts, images, keys = [], [], []

    def note(rows: Rows, out: Outputs) -> None:
        nonlocal done
        features[done : (done := done + len(rows))] = out.features
        parts.append(
            [x.cpu() for x in (state.ids_of(out), state.runners_up(out), scorer(rows, out))]
        )

    for rows, out in passes(state, source, progress, ranks):
        note(rows, out)
        keys.append(keys_of(rows.values))
        images += [] if state.keeps_features else [rows.values.to("cpu", copy=True)]
    values = state.stored(joined(images) if images else features[:n].cpu())
    batch = Keyed(values, np.concatenate(keys), file_array(source.paths(), n))
    earlier = batch[np.empty(0, np.int64)]
    if len(loose := loose[~np.isin(ledger.keys[loose], batch.keys)]):
        earlier = ledger.keyed(loose, state.keeps_features)
        note(earlier.rows, state.model.outputs(earlier.rows, ranks))
    return _Looked(batch, earlier, features[:done], *map(torch.cat, zip(*parts, strict=True)))


def _look_with_no_class(state: State, source: Source, progress: Progress, ranks: Ranks) -> _Looked:
    batch, ledger = read_keyed(source, state, progress, ranks), state.ledger
    loose = np.flatnonzero(ledger.alive & ~np.isin(ledger.keys, batch.keys))
    earlier = ledger.keyed(loose, True) if len(loose) else batch[loose]
    features = joined([batch.rows.values, earlier.rows.values]).to(state.held_out.device)
    nobody = torch.full((len(features),), -1)
    return _Looked(batch, earlier, features, nobody, nobody.clone(), nobody * torch.nan)


@dataclass(frozen=True)
class Options:
    accept: float
    min_size: int
    fineness: float
    seed: int
    pool: int


def discover(
    state: State,
    scorer: Scorer | None,
    source: Source,
    options: Options,
    progress: Progress | None,
    ranks: Ranks,
) -> Discovery:
    """Half of the progress is the reading, and half the search. Learned rows are left out of it.

    Args:
        scorer: None if the learner has no class.
    """
    n, total = len(source), max(1, 2 * len(source))

    def reading(done: int, _: int) -> None:
        if progress:
            progress(done, total)

    def searching(done: int, steps: int) -> None:
        reading(n + max(0, n - 1) * done // steps, total)

    if scorer is None:
        looked = _look_with_no_class(state, source, reading, ranks)
        is_novel, p_values, exemplars = (
            looked.predicted < 0,
            looked.scores.clone(),
            looked.features[:0],
        )
    elif len(state.memory) == 0:
        raise ValueError("memory is 0; discover compares a batch with the exemplars")
    else:
        guard, looked = scorer.calibrated(options.accept), _look(scorer, source, reading, ranks)
        is_novel, p_values, _ = guard.decide(looked.scores)
        exemplars = state.model.encoder.features_of(state.stored(state.memory.images), ranks)
    keys = np.concatenate([looked.batch.keys, looked.earlier.keys])
    held = torch.from_numpy(state.ledger.labels_of(keys))
    searched = (held < 0).nonzero()[:, 0]
    rows = looked.features if len(searched) == len(keys) else looked.features[searched]
    result = search(
        rows, exemplars, state.memory.labels.cpu(), options.min_size, options.seed,
        between(searching, 0, 0.8), ranks,
    )  # fmt: skip
    evidence = {
        "predicted": looked.predicted,
        "is_novel": is_novel,
        "p_value": p_values.nan_to_num(0),
    }
    kept = result._asdict() | {name: values[searched] for name, values in evidence.items()}
    answers = torch.from_numpy(state.catalogue.answers_of(held.numpy()))
    kept |= {"answers": answers, "min_size": torch.tensor(options.min_size)}
    n_pooled = int((state.ledger.labels_of(looked.earlier.keys) == POOL).sum())
    kept["is_thinned"] = torch.tensor(n_pooled > max(n, _FULL * options.pool))
    own, original = keys[searched.numpy()], keys[searched[result.original].numpy()]
    found = Discovery(
        None, None, looked.scores[:n], [], {}, {}, source.files, looked.batch, state.fingerprint(),
        looked.batch.keys.copy(), p_values[:n], looked.runners_up[:n],
        copies=dict(np.stack([own, original], 1)[own != original].tolist()), _search=kept,
        _earlier=looked.earlier,
    )  # fmt: skip
    found = regrouped(found, state, options.fineness, between(searching, 0.8, 1), ranks)
    if n:
        reading(total, total)
    return found


def regrouped(
    found: Discovery, state: State, fineness: float, progress: Progress, ranks: Ranks = ALONE
) -> Discovery:
    """With the groups of this fineness. Its `labels` and `is_novel` are tensors."""
    kept, earlier, n = found._search, found._earlier, len(found.rows)
    assert earlier is not None
    keys, labels = np.concatenate([found._rows.keys, earlier.keys]), kept["answers"].clone()
    searched = (labels < 0).nonzero()[:, 0]
    is_refused = torch.from_numpy(state.ledger.labels_of(keys) < POOL)[searched]
    result = Search(*(kept[name] for name in Search._fields))
    evidence = Evidence(kept["predicted"], kept["is_novel"], kept["p_value"], is_refused)
    biases = Biases(not state.keeps_features, bool(kept["is_thinned"]))
    made = ranks.on_first(
        lambda: propose(result, evidence, biases, int(kept["min_size"]), fineness, progress)
    )

    def group(each: Found) -> Group:
        own = dict.fromkeys(keys[searched[each.rows].numpy()].tolist())
        return Group([*own], int(evidence.predicted[each.rows].mode().values), *each[1:])

    labels[searched] = torch.where(made.is_known, evidence.predicted, -1)
    classes = dict(enumerate(made.classes, start=state.catalogue.next_id))
    rows = {label: searched[each.rows] for label, each in classes.items()}
    for label, own in rows.items():
        labels[own] = label
    groups, labels = {label: group(each) for label, each in classes.items()}, labels[:n]
    found = replace(
        found, labels=labels, is_novel=(labels >= state.catalogue.next_id) | (labels < 0),
        new_classes=[*classes], members={c: own[own < n].tolist() for c, own in rows.items()},
        nearest_known={label: each.nearest_known for label, each in groups.items()}, groups=groups,
        watch=[*map(group, made.watch)], corrections={}, fineness=fineness,
    )  # fmt: skip
    return completed(found, labels.numpy(), earlier)
