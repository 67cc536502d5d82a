"""A `Discovery` records what a search found. These functions check one, and fetch its rows."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.base import shorten_list
from ucl_fast.data.rows import Rows
from ucl_fast.learner.edits.relabel import fetch_held_rows
from ucl_fast.learner.state.ledger import (
    KeyedRows,
    KeyIndex,
)
from ucl_fast.learner.state.state import State
from ucl_fast.models.prototypes import PrototypeHead
from ucl_fast.ops.inputs import Array, as_tensor, unit_rows


@dataclass(frozen=True)
class Group:
    """A group is a set of similar rows: a proposed class, or a cluster on the watch list."""

    rows: list[int] = field(repr=False)
    """These are the ids of its rows, from the batch and the pool. The most typical is first."""
    nearest_known: int
    """This known class is now predicted for more of its rows than any other."""
    reason: str = ""
    """This says why a watched group is not proposed. It is empty for a proposal."""
    confidence: float = 0.0
    """A proposal has this share of its rows' neighbours among its own rows, beyond chance."""
    cost: float = 0.0
    """If it is learned, a proposal takes about this share of the known class `takes_from`."""
    takes_from: int = -1
    """This known class would lose the most to it. It is -1 if none would lose anything."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Discovery:
    """This is what `Learner.discover` found in a batch and the pool. `Learner.accept` learns it.

    `accept` honours changes to `labels` and `corrections`, and refuses changes to the groups. A
    discovery goes stale once the learner's classes gain or lose rows in any other way.
    """

    # These fields have one entry for each row of the batch.
    labels: Array = field(repr=False)
    """Each row has a known class's id, a proposed id, or -1 if it is an outlier in no group."""
    is_novel: Array = field(repr=False)
    """This is True for the rows of proposed classes, and for the outliers."""
    scores: Array = field(repr=False)
    """Each row has an outlier score. It is NaN if the learner has no class yet."""
    p_values: Array = field(default=None, repr=False)
    """Each row has the share of known images that look at least as novel."""
    runners_up: Array = field(default=None, repr=False)
    """Each row has the id of its second nearest known class, or -1."""
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64), repr=False)
    """Each row has an id, as in `Learner.records`."""
    files: list[str] | None = field(repr=False)
    """Each row has its file here, if the batch was read from files."""

    # These fields describe the groups.
    new_classes: list[int]
    """These are the proposed ids. The most confident is first, and of equal ones the largest."""
    members: dict[int, list[int]] = field(repr=False)
    """This maps each proposed id to its rows' indices in the batch, the most typical first."""
    nearest_known: dict[int, int]
    """This maps each proposed id to the known class that is most often predicted for its rows."""
    groups: dict[int, Group] = field(default_factory=dict, repr=False)
    """This maps each proposed id to its group, which includes rows from the pool."""
    watch: list[Group] = field(default_factory=list, repr=False)
    """These groups are probably new, but too small, too weak or too costly to propose."""
    fineness: float = 0.0
    """The proposed classes were asked to be this much finer than they would be at 0."""

    # These fields are indexed by row id.
    paths: dict[int, str] = field(default_factory=dict, repr=False)
    """This maps the id of each row that has a file to that file's absolute path."""
    copies: dict[int, int] = field(default_factory=dict, repr=False)
    """This maps the id of each near-copy to the id of the row that it is counted with."""
    corrections: dict[int, int | str] = field(default_factory=dict, repr=False)
    """You may put your own labels here, by row id, for `accept` to apply."""

    token: str = field(default="", repr=False)
    """This hash tells the discovery from others."""

    # The learner keeps these fields for `accept` and `regroup`.
    _batch: KeyedRows = field(repr=False)
    """These are the batch's features or images."""
    _pool_rows: KeyedRows | None = field(default=None, repr=False)
    """These are the pooled, junk and rejected rows that were searched with the batch."""
    _proposed_labels: np.ndarray | None = field(default=None, repr=False)
    """These are the labels as they were proposed, before any edit."""
    _search: dict[str, Tensor] = field(default_factory=dict, repr=False)
    """These results of the search let `regroup` skip it."""
    _fingerprint: str = field(repr=False)
    """This was the learner's `State.fingerprint` at the time of the search."""
    _n_changes: int = field(default=0, repr=False)
    """The learner had had this many changes at the time of the search."""
    _erased: tuple[int, ...] = field(default=(), repr=False)
    """These are the ids of the rows that the user has removed since."""

    @property
    def confidence(self) -> dict[int, float]:
        """Returns each proposal's confidence, from 0 to 1.

        Proposals with a higher one tend to be purer. It is not a probability.
        """
        return {label: group.confidence for label, group in self.groups.items()}


def finish_discovery(found: Discovery, labels: np.ndarray, earlier: KeyedRows) -> Discovery:
    """Returns the discovery with its proposed labels and earlier rows, and its paths and token."""
    paths = {
        key: file
        for part in (earlier, found._batch)
        if any(part.files)
        for key, file in zip(part.keys.tolist(), part.files, strict=True)
        if file
    }
    found = replace(found, paths=paths, _pool_rows=earlier, _proposed_labels=labels.copy())
    return replace(found, token=_compute_token(found))


def _compute_token(found: Discovery) -> str:
    """Returns a hash of all that `accept` relies on, except the fields that users may edit."""
    lists = [found.new_classes, [*found.members], [*found.groups], *found.members.values()]
    lists += [group.rows for group in (*found.groups.values(), *found.watch)]
    arrays = [
        found.rows,
        found._proposed_labels,
        as_tensor(found.is_novel, "is_novel").cpu(),
        *lists,
    ]
    digest = hashlib.sha256(found._fingerprint.encode())
    for values in arrays:
        digest.update(np.asarray(values, np.int64).tobytes() + b";")
    return digest.hexdigest()[:32]


def is_current(found: Discovery, state: State) -> bool:
    """Returns whether the discovery was made on this state, or was the last one accepted."""
    return state.accepted == found.token or found._fingerprint == state.fingerprint()


def is_pending(found: Discovery, state: State) -> bool:
    """Returns whether the discovery is current, and no part of it has been accepted or rejected."""
    return state.accepted != found.token and is_current(found, state)


def check_discovery(found: Discovery, state: State) -> None:
    """Raises unless `found` is a current discovery whose groups are as they were proposed."""
    if not isinstance(found, Discovery):
        raise TypeError(f"found is a {type(found).__name__}; expected the result of discover")
    if not is_current(found, state):
        raise ValueError(
            "this discovery is another learner's, or classes were learned or dropped since; "
            "discover again"
        )
    if _compute_token(found) != found.token:
        raise ValueError(
            "the discovery's groups, members, new_classes or is_novel were changed; change its "
            "labels in their place, or give accept labels= or classes="
        )


def batch_rows(found: Discovery) -> KeyedRows:
    """Returns the batch's rows, except those that the user has removed since."""
    return found._batch[~np.isin(found._batch.keys, found._erased)]


def find_erased_rows(found: Discovery, state: State) -> np.ndarray:
    """Returns the ids of the rows that were removed since the discovery, and not added again."""
    erased = np.array(found._erased, np.int64)
    return erased[state.ledger.find(erased) < 0]


def fetch_keyed_rows(found: Discovery, state: State, keys: np.ndarray) -> KeyedRows:
    """Returns the rows with these ids, in order, from the discovery or else from the ledger."""
    parts, positions, remaining = [], [], np.arange(len(keys))
    for held in (found._batch, found._pool_rows):
        assert held is not None
        index = np.where(
            np.isin(keys[remaining], found._erased), -1, KeyIndex(held.keys)(keys[remaining])
        )
        parts.append(held[index[index >= 0]])
        positions.append(remaining[index >= 0])
        remaining = remaining[index < 0]
    if missing := keys[remaining][state.ledger.find(keys[remaining]) < 0].tolist():
        raise ValueError(
            f"neither the discovery nor the learner holds the rows "
            f"{shorten_list([*map(str, missing)])}; if an earlier version made the discovery, "
            "discover again"
        )
    if len(remaining):
        parts.append(fetch_held_rows(state, keys[remaining]))
    order = np.concatenate([*positions, remaining])
    rows = KeyedRows.join(parts)
    return rows if (np.diff(order) > 0).all() else rows[order.argsort()]


def fetch_rows(found: Discovery, state: State, keys: Sequence[int] | np.ndarray) -> Rows:
    """Returns the features or images with these ids, from the discovery or else from the ledger."""
    return state.as_rows(fetch_keyed_rows(found, state, np.asarray(keys, np.int64)).rows.values)


class _PlainCosineHead(PrototypeHead):
    """This head stands in where no class gives a metric yet. It only normalises features."""

    def embed(self, features: Tensor) -> Tensor:
        return unit_rows(features.float())


def metric_head(state: State) -> PrototypeHead:
    """Returns a prototype head, whose `embed` maps features to the space where rows are compared.

    That is the learner's own head, or else one that is fitted here on the reference rows.
    """
    if not state.catalogue.learned:
        return _PlainCosineHead()
    if isinstance(head := state.model.head, PrototypeHead):
        return head
    head, knowledge = PrototypeHead(), state.knowledge
    head.grow(knowledge.features, knowledge.labels, torch.Generator())
    return head
