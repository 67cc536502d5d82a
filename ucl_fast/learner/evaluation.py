"""Judges a learner on labelled images: its accuracy and its false alarms, by class."""

from dataclasses import dataclass, field

import numpy as np
import torch

from ucl_fast.data.base import Source, some
from ucl_fast.data.label_text import whole_number
from ucl_fast.data.rows import Progress
from ucl_fast.learner.labels.reading import read_labels
from ucl_fast.learner.novelty.scoring import NO_THRESHOLD, Scorer, passes
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.ledger import keys_of, places_by_label
from ucl_fast.ops.devices import no_autocast
from ucl_fast.ops.inputs import Array, check_real


@dataclass(frozen=True)
class ClassResult:
    """How a learner did on the images of a class that it knows."""

    label: int
    n_images: int
    accuracy: float
    """The share that got this class, flagged as novel or not."""
    false_alarms: float | None
    """The share flagged as novel, or None with no threshold."""


@dataclass(frozen=True)
class UnknownClass:
    """What a learner made of the images of a class that it does not know."""

    name: str
    n_images: int
    flagged: float | None
    """The share flagged as novel, or None with no threshold."""
    nearest_known: int
    """The known class that takes most of them, and `nearest_share` the share that it takes."""
    nearest_share: float


@dataclass(frozen=True)
class Confusion:
    """Images of the class `label` that got the class `predicted`."""

    label: int
    predicted: int
    n_images: int
    share: float
    """Of the images of `label`."""
    rows: list[int] = field(repr=False)
    """Their places in the input, the surest mistake first."""


@dataclass(frozen=True)
class Evaluation:
    """What `Learner.evaluate` measured. A share is None where there is nothing to measure it on."""

    accuracy: float | None
    """The share of the known classes' images that got their class, flagged as novel or not."""
    false_alarms: float | None
    """The share of the known classes' images that were flagged as novel."""
    flagged: float | None
    """The share of the unknown classes' images that were flagged as novel."""
    n_known: int
    """How many images are of known classes, and `n_unknown` how many are not."""
    n_unknown: int
    n_learned_from: int
    """How many of the images the learner has learned from. They flatter it."""
    classes: dict[int, ClassResult] = field(repr=False)
    """By id, for each known class that has images."""
    unknown: list[UnknownClass] = field(repr=False)
    confusions: list[Confusion] = field(repr=False)
    """Every pair of known classes that was confused, the most images first."""
    notes: list[str] = field(repr=False)
    """Sentences on what to keep in mind when reading the figures."""


def evaluate(
    scorer: Scorer, source: Source, labels: Array | None, accept: float, progress: Progress | None
) -> Evaluation:
    state = scorer.state
    if check_real(accept, "accept") >= 1:
        raise ValueError(f"accept is {accept}; expected a share between 0 and 1")
    if len(source) == 0:
        raise ValueError("images is empty; expected at least one image")
    names, index, ids, notes = true_classes(source, labels, state.catalogue)
    with no_autocast(state.held_out.device):
        guard = scorer.calibrated(accept) if len(state.held_out) else None
        parts, keys = [], []
        for read, out in passes(state, source, progress):
            given = state.ids_of(out)
            is_novel = guard.decide(scorer(read, out)).is_novel if guard else given * 0
            parts.append((given, state.margins(out), is_novel))
            keys.append(keys_of(read.values))
    predicted, margins, alarms = (torch.cat(p).numpy(force=True) for p in zip(*parts, strict=True))

    def flagged(rows: np.ndarray) -> float | None:
        return float(alarms[rows].mean()) if guard and len(rows) else None

    truth = np.array(ids)[index]
    known, strange = np.flatnonzero(truth >= 0), np.flatnonzero(truth < 0)
    is_right = predicted == truth
    classes = {
        label: ClassResult(label, len(rows), float(is_right[rows].mean()), flagged(rows))
        for label, rows in _grouped(known, truth).items()
    }
    unknown = []
    for place, rows in _grouped(strange, index).items():
        nearest, taken = max(_grouped(rows, predicted).items(), key=lambda pair: len(pair[1]))
        share = len(taken) / len(rows)
        unknown.append(UnknownClass(names[place], len(rows), flagged(rows), nearest, share))
    wrong = known[~is_right[known]]
    confusions = [
        Confusion(label, other, len(rows), len(rows) / classes[label].n_images, rows.tolist())
        for label, own in _grouped(wrong[np.argsort(-margins[wrong])], truth).items()
        for other, rows in _grouped(own, predicted).items()
    ]
    confusions.sort(key=lambda confusion: (-confusion.n_images, -confusion.share))

    if n_learned := int((state.ledger.labels_of(np.concatenate(keys)) >= 0).sum()):
        notes.append(
            f"The learner has learned from {n_learned:,} of these {len(source):,} images, so the "
            "figures flatter it."
        )
    if guard is None:
        notes.append(f"Nothing is flagged as novel: {NO_THRESHOLD}.")
    return Evaluation(
        float(is_right[known].mean()) if len(known) else None, flagged(known), flagged(strange),
        len(known), len(strange), n_learned, classes, unknown, confusions,
        notes + _remarks(state.catalogue, classes, unknown),
    )  # fmt: skip


def _grouped(rows: np.ndarray, keys: np.ndarray) -> dict[int, np.ndarray]:
    """The rows that have each key, in their order."""
    return {key: rows[own] for key, own in places_by_label(keys[rows]).items()}


def true_classes(
    source: Source, given: Array | None, catalogue: Catalogue
) -> tuple[list[str], np.ndarray, list[int], list[str]]:
    """The distinct labels as text, each row's place in them, their known ids or -1, and notes."""
    labels = read_labels(source, given, catalogue, makes_classes=False)
    if labels is None:
        raise ValueError("expected labels, or an input that has its own, such as class folders")
    texts, taken = [*map(str, labels.given)], catalogue.taken
    known = [reading.label if reading.label in taken else -1 for reading in labels.readings]
    doubted = [
        text
        for text, number in zip(texts, known, strict=True)
        if number in catalogue.discovered and whole_number(text) == number
    ]
    note = (
        f"The labels {some(doubted)} are taken as the ids of discovered classes. The learner "
        "numbered those itself; if your numbers mean other classes, use names."
    )
    ids = catalogue.answers_of(np.array(known, np.int64)).tolist()
    return texts, labels.index, ids, [note] * bool(doubted)


def _remarks(
    catalogue: Catalogue, classes: dict[int, ClassResult], unknown: list[UnknownClass]
) -> list[str]:
    notes, names = [], dict(catalogue.names)
    if not classes:
        notes.append("No label is the name or the id of a known class, so there is no accuracy.")
    elif absent := sorted({*catalogue.answers, *catalogue.ids_by_name.values()} - {*classes}):
        listed = some([names.get(label, str(label)) for label in absent])
        notes.append(f"These known classes have no image here: {listed}.")
    unnamed = {*catalogue.discovered} - {*names}
    if pairs := [
        f"{own.name} to class {own.nearest_known}"
        for own in unknown
        if own.nearest_known in unnamed and own.nearest_share > 0.5
    ]:
        notes.append(
            f"Most images of some labels go to a discovered class with no name ({some(pairs)}). "
            "Give the class that name to have it judged as known."
        )
    return notes
