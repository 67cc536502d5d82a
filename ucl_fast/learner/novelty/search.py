"""The search splits a batch, together with the pool, into known classes, new ones and outliers.

This module runs the model and gathers the evidence. `ucl_fast.discovery` does the clustering.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ucl_fast.data.base import Source
from ucl_fast.data.open import Inputs, open_source
from ucl_fast.data.progress import Progress, stage_progress
from ucl_fast.data.rows import Rows
from ucl_fast.discovery.evidence import Evidence
from ucl_fast.discovery.proposals import propose
from ucl_fast.discovery.search import SearchResult, search
from ucl_fast.discovery.watch import CandidateGroup
from ucl_fast.learner.edits.learn import check_start_without_labels
from ucl_fast.learner.engine import Engine, Outcome
from ucl_fast.learner.novelty.costs import estimate_costs
from ucl_fast.learner.novelty.discovery import Discovery, Group, check_discovery, finish_discovery
from ucl_fast.learner.novelty.scoring import Scorer, check_accept, forward_batches, like_input
from ucl_fast.learner.state.ledger import (
    JUNK,
    NO_PLACES,
    POOL,
    REJECTED,
    KeyedRows,
    concat_rows,
    file_array,
    hash_rows,
)
from ucl_fast.learner.state.state import State, read_keyed
from ucl_fast.learner.tasks import make_blank_state
from ucl_fast.models.network import Outputs
from ucl_fast.models.protection import MAX_COST
from ucl_fast.ops.devices import no_autocast
from ucl_fast.ops.inputs import check_count
from ucl_fast.training.ranks import ALONE, Ranks

# The pool counts as full from this share of its size, since learning a class leaves a gap in it.
_FULL_POOL = 0.9


@dataclass(frozen=True, kw_only=True)
class _Options:
    """These are the checked arguments of `Learner.discover`, and the settings that it reads."""

    accept: float
    min_size: int
    fineness: float
    seed: int
    pool_size: int


@dataclass(frozen=True, kw_only=True)
class _Candidates:
    """This holds the rows to search, and the model's outputs for `batch` and then for `earlier`."""

    batch: KeyedRows
    earlier: KeyedRows
    """These are the ledger's pooled, junk and rejected rows that the batch does not repeat."""
    features: Tensor
    predicted: Tensor
    runners_up: Tensor
    scores: Tensor


def discover(
    engine: Engine,
    batch: Inputs,
    *,
    accept: float,
    min_size: int,
    fineness: float,
    progress: Progress | None,
    ranks: Ranks = ALONE,
) -> Discovery:
    """Checks the arguments, and returns the discovery with arrays of the same kind as `batch`."""
    options = _Options(
        accept=check_accept(accept),
        min_size=check_count(min_size, "min_size", least=3),
        fineness=_check_fineness(fineness),
        seed=engine.settings.seed,
        pool_size=engine.settings.pool_size,
    )
    n_changes = engine.snapshot.n_changes
    with no_autocast(engine.device):
        found = _search_with_engine(engine, open_source(batch), options, progress, ranks)
    names = "labels", "is_novel", "scores", "p_values", "runners_up"
    arrays = {name: like_input(getattr(found, name), batch) for name in names}
    return replace(found, **arrays, _n_changes=n_changes)


def regroup(engine: Engine, found: Discovery, fineness: float) -> Discovery:
    """Returns the discovery with its groups at another fineness, from the search that it keeps."""
    check_discovery(found, state := engine.started_state)
    if found._fingerprint != state.fingerprint() or not found._search:
        raise ValueError(
            "a part of this discovery was learned or removed, or an earlier version made it; "
            "undo that, or discover again"
        )
    with no_autocast(engine.device):
        regrouped = _propose_groups(
            found, state, _check_fineness(fineness), stage_progress(None, 0, 1)
        )
    return replace(
        regrouped,
        labels=like_input(regrouped.labels, found.scores),
        is_novel=like_input(regrouped.is_novel, found.scores),
    )


def _check_fineness(given: float) -> float:
    if isinstance(given, bool) or not isinstance(given, int | float | np.integer | np.floating):
        raise TypeError(f"fineness is {given!r}; expected a number")
    if not -2 <= given <= 2:
        raise ValueError(f"fineness is {given}; expected -2 (coarser) to 2 (finer)")
    return float(given)


def _search_with_engine(
    engine: Engine, source: Source, options: _Options, progress: Progress | None, ranks: Ranks
) -> Discovery:
    """Searches on the current state. A new learner first gets the network that gives features."""
    if (state := engine.state_or_none) and state.catalogue.learned:
        scorer = engine.scorer()
        return _search_batch(scorer.state, scorer, source, options, progress, ranks)
    check_start_without_labels(engine.settings)
    if state:
        return _search_batch(state, None, source, options, progress, ranks)
    if len(source) == 0:
        raise ValueError("batch is empty; a new learner expects at least one image")
    with engine.lock:
        if engine.state_or_none:  # Another thread came first.
            return _search_with_engine(engine, source, options, progress, ranks)
        blank = make_blank_state(engine.settings, source, engine.device)
        found = _search_batch(blank, None, source, options, progress, ranks)
        engine.change(lambda: Outcome(blank, what=None))
    return found


def _search_batch(
    state: State,
    scorer: Scorer | None,
    source: Source,
    options: _Options,
    progress: Progress | None,
    ranks: Ranks,
) -> Discovery:
    """Returns the discovery, with tensors for arrays. Rows that are in a class are not searched.

    Args:
        scorer: None if the learner has no class.
        progress: Reading takes its first half, and the search its second.
    """
    n_rows, total = len(source), max(1, 2 * len(source))

    def report_reading(done: int, _: int) -> None:
        if progress:
            progress(done, total)

    def report_searching(done: int, steps: int) -> None:
        report_reading(n_rows + max(0, n_rows - 1) * done // steps, total)

    if scorer is None:
        candidates = _read_without_classes(state, source, report_reading, ranks)
        is_novel, p_values = candidates.predicted < 0, candidates.scores.clone()
        exemplars = candidates.features[:0]
    elif len(state.memory) == 0:
        raise ValueError("memory is 0; discover compares a batch with the exemplars")
    else:
        threshold = scorer.calibrated(options.accept)
        candidates = _read_and_score(scorer, source, report_reading, ranks)
        is_novel, p_values, _ = threshold.decide(candidates.scores)
        exemplars = state.model.encoder.features_of(state.as_rows(state.memory.images), ranks)

    keys = np.concatenate([candidates.batch.keys, candidates.earlier.keys])
    held_labels = torch.from_numpy(state.ledger.labels_of(keys))
    searched = (held_labels < 0).nonzero()[:, 0]
    features = candidates.features if len(searched) == len(keys) else candidates.features[searched]
    result = search(
        features,
        exemplars,
        state.memory.labels.cpu(),
        options.min_size,
        options.seed,
        stage_progress(report_searching, 0, 0.8),
        ranks,
    )

    # A saved discovery holds these tensors under these names.
    n_pooled = int((state.ledger.labels_of(candidates.earlier.keys) == POOL).sum())
    for_regrouping = result._asdict() | {
        "predicted": candidates.predicted[searched],
        "is_novel": is_novel[searched],
        "p_value": p_values.nan_to_num(0)[searched],
        "answers": torch.from_numpy(state.catalogue.answers_of(held_labels.numpy())),
        "min_size": torch.tensor(options.min_size),
        "is_thinned": torch.tensor(n_pooled > max(n_rows, _FULL_POOL * options.pool_size)),
    }
    searched_keys, originals = keys[searched.numpy()], keys[searched[result.original].numpy()]
    copies = np.stack([searched_keys, originals], 1)[searched_keys != originals]
    ungrouped = Discovery(
        labels=None,
        is_novel=None,
        scores=candidates.scores[:n_rows],
        new_classes=[],
        members={},
        nearest_known={},
        files=source.files,
        rows=candidates.batch.keys.copy(),
        p_values=p_values[:n_rows],
        runners_up=candidates.runners_up[:n_rows],
        copies=dict(copies.tolist()),
        _batch=candidates.batch,
        _pool_rows=candidates.earlier,
        _fingerprint=state.fingerprint(),
        _search=for_regrouping,
    )
    report_grouping = stage_progress(report_searching, 0.8, 1)
    found = _propose_groups(ungrouped, state, options.fineness, report_grouping, ranks)
    if n_rows:
        report_reading(total, total)
    return found


def _read_and_score(
    scorer: Scorer, source: Source, progress: Progress, ranks: Ranks
) -> _Candidates:
    """Runs the model and the detector on the batch, and on the ledger's rows that have no class."""
    state, ledger, n_rows = scorer.state, scorer.state.ledger, len(source)
    classless = ledger.places([POOL, JUNK, REJECTED])
    known = state.knowledge.features
    # The features are written in place, so that a large batch is never held twice.
    features, n_done = known.new_empty(n_rows + len(classless), known.shape[1]), 0
    results, images, keys = [], [], []

    def collect(rows: Rows, outputs: Outputs) -> None:
        nonlocal n_done
        features[n_done : n_done + len(rows)] = outputs.features
        n_done += len(rows)
        columns = *state.predict_two_ids(outputs), scorer(rows, outputs)
        results.append([column.cpu() for column in columns])

    for rows, outputs in forward_batches(state, source, progress, ranks):
        collect(rows, outputs)
        keys.append(hash_rows(rows.values))
        if not state.keeps_features:
            images.append(rows.values.to("cpu", copy=True))
    values = state.as_rows(concat_rows(images) if images else features[:n_rows].cpu())
    batch = KeyedRows(values, np.concatenate(keys), file_array(source.paths(), n_rows))
    earlier = batch[NO_PLACES]
    classless = classless[~np.isin(ledger.keys[classless], batch.keys)]
    if len(classless):
        earlier = ledger.keyed(classless, state.keeps_features)
        collect(earlier.rows, state.model.outputs(earlier.rows, ranks))
    predicted, runners_up, scores = map(torch.cat, zip(*results, strict=True))
    return _Candidates(
        batch=batch,
        earlier=earlier,
        features=features[:n_done],
        predicted=predicted,
        runners_up=runners_up,
        scores=scores,
    )


def _read_without_classes(
    state: State, source: Source, progress: Progress, ranks: Ranks
) -> _Candidates:
    """Reads the rows for a learner with no class. Every prediction is -1, and every score NaN."""
    batch, ledger = read_keyed(source, state, progress, ranks), state.ledger
    others = np.flatnonzero(ledger.alive & ~np.isin(ledger.keys, batch.keys))
    earlier = ledger.keyed(others, are_features=True) if len(others) else batch[NO_PLACES]
    features = concat_rows([batch.rows.values, earlier.rows.values]).to(state.held_out.device)
    no_class = torch.full((len(features),), -1)
    return _Candidates(
        batch=batch,
        earlier=earlier,
        features=features,
        predicted=no_class,
        runners_up=no_class.clone(),
        scores=no_class * torch.nan,
    )


def _propose_groups(
    found: Discovery, state: State, fineness: float, progress: Progress, ranks: Ranks = ALONE
) -> Discovery:
    """Returns the discovery grouped at this fineness. Its `labels` and `is_novel` are tensors."""
    kept, earlier, n_rows = found._search, found._pool_rows, len(found.rows)
    assert earlier is not None
    keys, labels = np.concatenate([found._batch.keys, earlier.keys]), kept["answers"].clone()
    searched = (labels < 0).nonzero()[:, 0]
    is_refused = torch.from_numpy(np.isin(state.ledger.labels_of(keys), [JUNK, REJECTED]))[searched]
    result = SearchResult(*(kept[name] for name in SearchResult._fields))
    evidence = Evidence(kept["predicted"], kept["is_novel"], kept["p_value"], is_refused)
    min_size, is_thinned = int(kept["min_size"]), bool(kept["is_thinned"])
    proposals = ranks.on_first(
        lambda: propose(result, evidence, is_thinned, min_size, fineness, progress)
    )

    def as_group(cluster: CandidateGroup) -> Group:
        return Group(
            rows=[*dict.fromkeys(keys[searched[cluster.rows].numpy()].tolist())],
            nearest_known=int(evidence.predicted[cluster.rows].mode().values),
            reason=cluster.reason,
            confidence=cluster.confidence,
        )

    candidates = ranks.on_first(
        lambda: _with_costs(state, found, [*map(as_group, proposals.classes)])
    )
    labels[searched] = torch.where(proposals.is_known, evidence.predicted, -1)
    groups: dict[int, Group] = {}
    members, watch = {}, [*map(as_group, proposals.watch)]
    for group, cluster in zip(candidates, proposals.classes, strict=True):
        if group.reason:
            watch.append(group)
            continue
        label, rows = state.catalogue.next_id + len(groups), searched[cluster.rows]
        labels[rows] = label
        groups[label], members[label] = group, rows[rows < n_rows].tolist()
    labels = labels[:n_rows]
    found = replace(
        found,
        labels=labels,
        is_novel=(labels >= state.catalogue.next_id) | (labels < 0),
        new_classes=[*groups],
        members=members,
        nearest_known={label: group.nearest_known for label, group in groups.items()},
        groups=groups,
        watch=sorted(watch, key=lambda group: -len(group.rows)),
        corrections={},
        fineness=fineness,
    )
    return finish_discovery(found, labels.numpy(), earlier)


def _with_costs(state: State, found: Discovery, groups: list[Group]) -> list[Group]:
    """Returns the groups with their costs, and a reason where a labelled class loses too much."""
    catalogue, judged = state.catalogue, []
    pairs = zip(catalogue.learned, catalogue.answers, strict=True)
    labelled = {answer for label, answer in pairs if label not in catalogue.discovered}
    costs = estimate_costs(state, found, [group.rows for group in groups])
    for group, shares in zip(groups, costs, strict=True):
        too_high = [c for c, share in shares.items() if c in labelled and share > MAX_COST]
        worst = next(iter(too_high or shares), -1)
        reason = f"It would take {shares[worst]:.0%} of a labelled class." if too_high else ""
        cost = round(shares.get(worst, 0.0), 3)
        judged.append(replace(group, reason=reason, cost=cost, takes_from=worst))
    return judged
