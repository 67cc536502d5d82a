"""Gathers the rows for a ranking from a learner."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from ucl_fast.data.open import open_source
from ucl_fast.data.progress import Progress
from ucl_fast.data.rows import Rows
from ucl_fast.learner.access import settings_of, snapshot_of
from ucl_fast.learner.evaluation import read_true_classes
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.scoring import forward_batches
from ucl_fast.learner.state.state import read_rows
from ucl_fast.models.network import INFERENCE_BATCH
from ucl_fast.ranking.samples import Batches, RankingData, Sample


def read_learner(
    learner: Learner, known: Any, novel: Any, labels: Any, progress: Progress | None
) -> RankingData:
    """Returns the rows to rank on for a learner. The known rows default to its held-out ones.

    Detectors are fitted on the rows that the learner itself fits them on.
    """
    state, notes = snapshot_of(learner).state, []

    def read(data: Any, name: str) -> Sample:
        """Runs the learner's model on `data`. Only the known rows get labels."""
        source = open_source(data, labelled="train" if name == "known" else None)
        if len(source) == 0:
            raise ValueError(f"{name} is empty; expected at least one row")
        outputs = [out for _, out in forward_batches(state, source, progress)]
        ids = None
        has_own_labels = name == "known" and source.has_labels and source.labels() is not None
        if name == "known" and (labels is not None or has_own_labels or novel is None):
            _, index, class_ids, remarks = read_true_classes(source, labels, state.catalogue)
            ids = np.array(class_ids)[index]
            notes.extend(remarks)
        features, logits = zip(*((out.features, out.logits) for out in outputs), strict=True)
        inputs = _as_batches(lambda: read_rows(source, state.framing, None), features[0].device)
        return Sample(torch.cat(features), torch.cat(logits), ids, inputs)

    if known is not None:
        rows = read(known, "known")
    elif labels is not None:
        raise ValueError("labels were given, and no known rows; expected both or neither")
    elif len(state.held_out) == 0:
        raise ValueError("the learner holds no rows out; give known rows that it has not learned")
    else:
        held_out = state.as_rows(state.held_out)
        out, ids = state.model.outputs(held_out), state.held_out_ids.numpy(force=True)
        has_inputs = not held_out.are_features or state.framing is None
        inputs = _as_batches(lambda: iter([held_out]), out.features.device) if has_inputs else None
        rows = Sample(out.features, out.logits, state.catalogue.answers_of(ids), inputs)
        notes.append("The known rows are those that the learner holds out for its threshold.")
    novel_samples = [] if novel is None else [read(novel, "novel")]
    if rows.labels is not None and (is_unknown := rows.labels < 0).any():
        if is_unknown.all():
            raise ValueError("no label of known is the name or the id of a class of the learner")
        novel_samples, rows = [*novel_samples, rows.select(is_unknown)], rows.select(~is_unknown)
        notes.append(f"{is_unknown.sum():,} rows of known are of other classes, and so are novel.")
    if isinstance(current := settings_of(learner).detector, str):
        notes.append(f"The learner now uses {current}.")
    try:
        head: nn.Linear | str = state.knowledge.linear_head
    except ValueError as error:
        head = str(error)
    classes = np.array(state.catalogue.answers)
    return RankingData(
        fit=state.knowledge,
        classes=classes,
        known=rows,
        novel=novel_samples,
        head=head,
        model=state.model,
        notes=notes,
    )


def _as_batches(parts: Callable[[], Iterator[Rows]], device: torch.device) -> Batches:
    """Returns a reader that gives the rows of `parts` as batches of the model's inputs."""
    return lambda: (
        Rows(batch.to(device), rows.are_features).as_inputs()
        for rows in parts()
        for batch in rows.values.split(INFERENCE_BATCH)
    )
