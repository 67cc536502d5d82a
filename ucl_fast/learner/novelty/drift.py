"""This module marks the proposals that blur or new lighting explains better than a new class.

The exemplars nearest to a proposal are given its blur and its lighting. Under drift, that closes
the gap between their features and the proposal's. A new class keeps its distance, however close it
was to begin with.
"""

import functools
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.data.base import shorten_list
from ucl_fast.data.images.pixels import to_float
from ucl_fast.data.items import ItemsSource
from ucl_fast.data.progress import Progress
from ucl_fast.learner.access import snapshot_of
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty.conditions import imitate_conditions
from ucl_fast.learner.novelty.discovery import Discovery, fetch_rows
from ucl_fast.models.network import INFERENCE_BATCH
from ucl_fast.ops.devices import no_autocast
from ucl_fast.ops.inputs import InputWarning, unit_rows

# The test pairs up to this many of a proposal's images with an exemplar each.
_PAIRS = 16
# A mark needs this many exemplars, and as many images in the proposal that are not near-copies.
_FEWEST_PAIRS = 8
# If each exemplar must go through the backbone, the pairs are chosen among at most this many.
_CANDIDATES = 2048
# Drift leaves at most this share of the gap, and of the proposal's own variance.
_MAX_RESIDUAL = 1 / 3


def mark_drift(
    learner: Learner, found: Discovery, progress: Progress | None = None
) -> dict[int, str]:
    """Returns a sentence for each proposed id that drift explains.

    A proposal can be marked only if its rows' pixels are stored, or can be read from files.
    """
    if not learner.classes or not found.groups or snapshot_of(learner).state.framing is None:
        return {}
    marks = {}
    with no_autocast(learner.device), torch.no_grad():
        test = _DriftTest(learner, found)
        for done, (label, group) in enumerate(found.groups.items(), start=1):
            if words := test.find_changes(group.rows):
                listed = " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
                marks[label] = f"Known images look like these under {listed}."
            if progress:
                progress(done, len(found.groups))
    if test.unreadable:
        warnings.warn(
            f"unreadable files may leave drift unmarked: {shorten_list(sorted(test.unreadable))}",
            InputWarning,
            stacklevel=2,
        )
    return marks


def closes_gap(members: Tensor, before: Tensor, after: Tensor) -> bool:
    """Tells whether a change takes known images nearly all the way to a proposal's.

    A gap is the squared distance between two mean features. It is estimated from the products of
    different pairs' differences, to which the pairs' own noise adds nothing on average.

    Args:
        members: Features of the proposal's images.
        before: Features of a known image for each of them.
        after: Features of the same known images, changed.
    """
    members, before, after = (unit_rows(x.float()) for x in (members, before, after))
    gaps, residuals = _mean_products(members - before), _mean_products(members - after)
    gap = float(gaps.mean())
    # No imitation is exact, so images that hardly vary are held to a ninth of the gap.
    variance = max(float(members.var(0).sum()), _MAX_RESIDUAL * gap)
    if gap <= 0 or residuals.mean() >= _MAX_RESIDUAL * min(gap, variance):
        return False
    surplus = gaps / 2 - residuals  # This is positive if the change explains most of the gap.
    # Each product has two pairs in it, which doubles the standard error.
    standard_error = 2 * surplus.std() / len(surplus) ** 0.5
    return bool(surplus.mean() > 2 * standard_error)


def _mean_products(rows: Tensor) -> Tensor:
    """Returns each row's mean product with the other rows."""
    return (rows * (rows.sum(0) - rows)).sum(1) / (len(rows) - 1)


class _DriftTest:
    """This tests one discovery's proposals for drift, and notes the files that it cannot read."""

    def __init__(self, learner: Learner, found: Discovery) -> None:
        self.state, self.found = snapshot_of(learner).state, found
        self.unreadable: set[str] = set()
        records = learner.records()
        exemplars = records[records["status"] == "exemplar"].sort_values("label", kind="stable")
        self.files = dict(zip(exemplars["row"], exemplars["file"], strict=True)) | found.paths
        if self.state.keeps_features:
            self.candidates = exemplars["row"][exemplars["file"].notna()].tolist()
        else:
            self.candidates = _sample_evenly(exemplars["row"].tolist(), _CANDIDATES)
        self.centre = unit_rows(self.state.knowledge.features.float()).mean(0)

    def find_changes(self, rows: Sequence[int]) -> list[str]:
        """Returns words for the changes that explain these rows, or none."""
        if self.state.keeps_features:
            rows = [row for row in rows if row in self.found.paths]
        rows = [row for row in rows if row not in self.found.copies]
        members = self._pixels(_sample_evenly(rows, min(_PAIRS, len(self.candidates))))
        if len(members) < _FEWEST_PAIRS:
            return []
        features = self._features([*members])
        nearest = self._nearest_exemplars(features)
        known = self._pixels(nearest)
        if len(known) < _FEWEST_PAIRS:
            return []
        changed, words = imitate_conditions(*(torch.stack([*x.values()]) for x in (known, members)))
        if not words:
            return []
        after = self.state.model.encoder.extract((changed * 255).round().byte())
        paired = features[[row in known for row in nearest]]
        return words if closes_gap(paired, self._features([*known]), after) else []

    def _nearest_exemplars(self, features: Tensor) -> list[int]:
        """Returns the id of each row's nearest exemplar. No exemplar is chosen twice."""
        chosen: list[int] = []
        for cosines in (self._centre(features) @ self._candidate_directions.T).cpu():
            cosines[chosen] = -2
            chosen.append(int(cosines.argmax()))
        return [self.candidates[place] for place in chosen]

    @functools.cached_property
    def _candidate_directions(self) -> Tensor:
        starts = range(0, len(self.candidates), INFERENCE_BATCH)
        parts = [self._features(self.candidates[i : i + INFERENCE_BATCH]) for i in starts]
        return self._centre(torch.cat(parts))

    def _centre(self, features: Tensor) -> Tensor:
        """Returns the unit features, centred on the known rows' mean and normalised again."""
        return F.normalize(unit_rows(features.float()) - self.centre)

    def _features(self, rows: list[int]) -> Tensor:
        stored = fetch_rows(self.found, self.state, rows)
        return self.state.model.encoder.features_of(stored)

    def _pixels(self, rows: list[int]) -> dict[int, Tensor]:
        """Returns the image of each row that can be read, as floats on the CPU."""
        if rows and not self.state.keeps_features:
            stored = fetch_rows(self.found, self.state, rows)
            return dict(zip(rows, to_float(stored.values.cpu()), strict=True))
        images = {}
        for row in rows:
            try:
                source = ItemsSource([self.files[row]])
                images[row] = to_float(source.read(slice(1), self.state.framing))[0]
            except ValueError:
                self.unreadable.add(self.files[row])
        return images


def _sample_evenly(rows: Sequence[int], most: int) -> list[int]:
    """Returns at most `most` of the rows, evenly spaced."""
    places = np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)
    return [rows[place] for place in places]
