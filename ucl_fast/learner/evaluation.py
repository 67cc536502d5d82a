"""This module judges a learner on labelled images: its accuracy and false alarms, by class."""

from dataclasses import dataclass, field

import numpy as np
import torch

from ucl_fast.data.base import Source, shorten_list
from ucl_fast.data.label_text import parse_whole_number
from ucl_fast.data.progress import Progress
from ucl_fast.learner.labels.reading import read_labels
from ucl_fast.learner.novelty.scoring import NO_THRESHOLD, Scorer, check_accept, forward_batches
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.ledger import hash_rows, places_by_label
from ucl_fast.ops.devices import no_autocast
from ucl_fast.ops.inputs import Array


@dataclass(frozen=True)
class ClassResult:
    """This says how a learner did on the images of one class that it knows."""

    label: int
    n_images: int
    accuracy: float
    """This share of them got their class, whether or not they were flagged as novel."""
    false_alarms: float | None
    """This share of them was flagged as novel. It is None if there is no threshold."""


@dataclass(frozen=True)
class UnknownClass:
    """This says what a learner made of the images of one class that it does not know."""

    name: str
    n_images: int
    flagged: float | None
    """This share of them was flagged as novel. It is None if there is no threshold."""
    nearest_known: int
    """This known class was predicted for more of them than any other."""
    nearest_share: float
    """This share of them got the class `nearest_known`."""


@dataclass(frozen=True)
class Confusion:
    """This lists the images of the class `label` that got the class `predicted`."""

    label: int
    predicted: int
    n_images: int
    share: float
    """They are this share of all the images of `label`."""
    rows: list[int] = field(repr=False)
    """These are their indices in the input. The most confident mistake is first."""


@dataclass(frozen=True)
class Evaluation:
    """`Learner.evaluate` returns these figures. A share is None if nothing measures it."""

    accuracy: float | None
    """This share of the known classes' images got their class, flagged as novel or not."""
    false_alarms: float | None
    """This share of the known classes' images was flagged as novel."""
    flagged: float | None
    """This share of the unknown classes' images was flagged as novel."""
    n_known: int
    """This many images are of known classes."""
    n_unknown: int
    """This many images are of classes that the learner does not know."""
    n_learned_from: int
    """The learner has learned from this many of the images, which flatters its figures."""
    classes: dict[int, ClassResult] = field(repr=False)
    """This maps the id of each known class that has images to its result."""
    unknown: list[UnknownClass] = field(repr=False)
    """Each label that is not a known class has its result here."""
    confusions: list[Confusion] = field(repr=False)
    """This lists every pair of known classes that was confused, the most frequent first."""
    notes: list[str] = field(repr=False)
    """These sentences say what to keep in mind when reading the figures."""


def evaluate(
    scorer: Scorer, source: Source, labels: Array | None, accept: float, progress: Progress | None
) -> Evaluation:
    """Returns the learner's figures on the source, under `labels` or else the source's own."""
    state = scorer.state
    check_accept(accept)
    if len(source) == 0:
        raise ValueError("images is empty; expected at least one image")
    names, index, ids, notes = read_true_classes(source, labels, state.catalogue)
    with no_autocast(state.held_out.device):
        threshold = scorer.calibrated(accept) if scorer.has_threshold else None
        parts, keys = [], []
        for batch, outputs in forward_batches(state, source, progress):
            predictions = state.predict_ids(outputs)
            is_novel = torch.zeros_like(predictions)
            if threshold:
                is_novel = threshold.decide(scorer(batch, outputs)).is_novel
            parts.append((predictions, state.margins(outputs), is_novel))
            keys.append(hash_rows(batch.values))
    predicted, margins, alarms = (torch.cat(p).numpy(force=True) for p in zip(*parts, strict=True))

    def flagged(rows: np.ndarray) -> float | None:
        return float(alarms[rows].mean()) if threshold and len(rows) else None

    truth = np.array(ids)[index]
    known_rows, unknown_rows = np.flatnonzero(truth >= 0), np.flatnonzero(truth < 0)
    is_right = predicted == truth
    classes = {
        label: ClassResult(
            label=label,
            n_images=len(rows),
            accuracy=float(is_right[rows].mean()),
            false_alarms=flagged(rows),
        )
        for label, rows in _group_by(known_rows, truth).items()
    }
    unknown = []
    for place, rows in _group_by(unknown_rows, index).items():
        nearest, taken = max(_group_by(rows, predicted).items(), key=lambda pair: len(pair[1]))
        unknown.append(
            UnknownClass(
                name=names[place],
                n_images=len(rows),
                flagged=flagged(rows),
                nearest_known=nearest,
                nearest_share=len(taken) / len(rows),
            )
        )
    wrong = known_rows[~is_right[known_rows]]
    confusions = [
        Confusion(
            label=label,
            predicted=other,
            n_images=len(rows),
            share=len(rows) / classes[label].n_images,
            rows=rows.tolist(),
        )
        for label, mistakes in _group_by(wrong[np.argsort(-margins[wrong])], truth).items()
        for other, rows in _group_by(mistakes, predicted).items()
    ]
    confusions.sort(key=lambda confusion: (-confusion.n_images, -confusion.share))

    if n_learned := int((state.ledger.labels_of(np.concatenate(keys)) >= 0).sum()):
        notes.append(
            f"The learner has learned from {n_learned:,} of these {len(source):,} images, so the "
            "figures flatter it."
        )
    if threshold is None:
        notes.append(f"Nothing is flagged as novel: {NO_THRESHOLD}.")
    return Evaluation(
        accuracy=float(is_right[known_rows].mean()) if len(known_rows) else None,
        false_alarms=flagged(known_rows),
        flagged=flagged(unknown_rows),
        n_known=len(known_rows),
        n_unknown=len(unknown_rows),
        n_learned_from=n_learned,
        classes=classes,
        unknown=unknown,
        confusions=confusions,
        notes=notes + _write_class_notes(state.catalogue, classes, unknown),
    )


def _group_by(rows: np.ndarray, keys: np.ndarray) -> dict[int, np.ndarray]:
    """Groups the rows by their entry in `keys`. Each group keeps the rows' order."""
    return {key: rows[index] for key, index in places_by_label(keys[rows]).items()}


def read_true_classes(
    source: Source, given: Array | None, catalogue: Catalogue
) -> tuple[list[str], np.ndarray, list[int], list[str]]:
    """Matches the labels of test data to the learner's classes.

    Returns:
        The distinct labels as text, each row's index into them, the class id of each distinct label
        or -1 if it is unknown, and any notes for the user.
    """
    labels = read_labels(source, given, catalogue, makes_classes=False)
    if labels is None:
        raise ValueError("expected labels, or an input that has its own, such as class folders")
    texts, taken = [*map(str, labels.given)], catalogue.taken
    known = [reading.label if reading.label in taken else -1 for reading in labels.readings]
    doubted = [
        text
        for text, number in zip(texts, known, strict=True)
        if number in catalogue.discovered and parse_whole_number(text) == number
    ]
    note = (
        f"The labels {shorten_list(doubted)} are taken as the ids of discovered classes. The "
        "learner numbered those itself; if your numbers mean other classes, use names."
    )
    ids = catalogue.answers_of(np.array(known, np.int64)).tolist()
    return texts, labels.index, ids, [note] if doubted else []


def _write_class_notes(
    catalogue: Catalogue, classes: dict[int, ClassResult], unknown: list[UnknownClass]
) -> list[str]:
    """Returns notes on known classes with no image, and on labels that match unnamed classes."""
    notes, names = [], dict(catalogue.names)
    if not classes:
        notes.append("No label is the name or the id of a known class, so there is no accuracy.")
    elif absent := sorted({*catalogue.answers, *catalogue.ids_by_name.values()} - {*classes}):
        listed = shorten_list([names.get(label, str(label)) for label in absent])
        notes.append(f"These known classes have no image here: {listed}.")
    unnamed = {*catalogue.discovered} - {*names}
    if pairs := [
        f"{result.name} to class {result.nearest_known}"
        for result in unknown
        if result.nearest_known in unnamed and result.nearest_share > 0.5
    ]:
        notes.append(
            f"Most images of some labels go to a discovered class with no name "
            f"({shorten_list(pairs)}). Give the class that name to have it judged as known."
        )
    return notes
