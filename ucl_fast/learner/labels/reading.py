"""These functions turn an input's own labels, or those given beside it, into class ids."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ucl_fast.data.arrays import FileLabels, label_vector
from ucl_fast.data.base import Source
from ucl_fast.data.items import FolderSource
from ucl_fast.data.label_text import (
    is_placeholder,
    missing_label_error,
    parse_whole_number,
    tidy_text,
)
from ucl_fast.data.shared_folders import NO_CLASS, read_shared_labels
from ucl_fast.learner.labels.spelling import Label, Reading, Spelling
from ucl_fast.learner.state.catalogue import Catalogue
from ucl_fast.learner.state.classifier_classes import ClassifierCatalogue, ClassifierOutputs
from ucl_fast.learner.state.ledger import JUNK, POOL, KeyedRows
from ucl_fast.learner.state.state import State
from ucl_fast.ops.inputs import Array, row_blocks


@dataclass(frozen=True)
class Labels:
    """This holds the labels of an input, resolved against a learner's classes."""

    given: list[Label]
    """These are the distinct labels, as they were given."""
    readings: list[Reading]
    """These say what each distinct label means."""
    index: np.ndarray
    """Each row has an index into `given` and `readings`."""
    names: dict[int, str] = field(default_factory=dict)
    """The input lists these names for its new ids."""


def spelling_of(catalogue: Catalogue, proposed: Mapping[int, str | None] | None = None) -> Spelling:
    """Returns the `Spelling` of these classes, and of the `proposed` ids with any names."""
    names = {number: name for name, number in catalogue.ids_by_name.items()}
    proposed = proposed or {}
    names |= {number: name for number, name in proposed.items() if name is not None}
    return Spelling({*catalogue.taken, *proposed}, names, discovered=catalogue.discovered)


def distinct_labels(
    given: Array, n_rows: int, name: str = "labels"
) -> tuple[list[Any], np.ndarray]:
    """Returns the distinct labels, ids before names, and each row's index into them.

    A single label is every row's.
    """
    if isinstance(given, int | str | np.integer) and not isinstance(given, bool):
        return distinct_labels([given], 1, name)[0], np.zeros(n_rows, np.int64)
    labels = label_vector(given, name, n_rows)
    if labels.dtype.kind != "U" or not _keeps_types(given):
        distinct, index = np.unique(labels, return_inverse=True)
        return distinct.tolist(), index
    pairs = zip(np.array(given, dtype=object).ravel(), labels.tolist(), strict=True)
    typed = [int(value) if _is_whole_number(value) else text for value, text in pairs]
    order = sorted({*typed}, key=lambda label: (isinstance(label, str), label))
    places = {label: place for place, label in enumerate(order)}
    return order, np.array([places[label] for label in typed], np.int64)


def _is_whole_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and float(value).is_integer()


def _keeps_types(given: Array) -> bool:
    """Returns whether ids stay numbers beside names. In a NumPy array of text, they do not."""
    return isinstance(given, list | tuple) or getattr(given, "dtype", None) == np.dtype(object)


def read_labels(
    source: Source, given: Array | None, catalogue: Catalogue, *, makes_classes: bool
) -> Labels | None:
    """Resolves the `given` labels, or else the source's own. Returns None if there are neither.

    Args:
        makes_classes: Whether an unknown name makes a class. If not, a name that a program gave
            and no class has is read as a folder's name is, and may so be an id.
    """
    spelling, origin = spelling_of(catalogue), source.label_origin if given is None else "code"
    if isinstance(given, FileLabels):
        given, origin = given.values, "file"
    if given is None and origin == "csv":
        cells, index = np.unique(np.array(source.label_cells(), str), return_inverse=True)
        return _read_text_labels(cells.tolist(), index, spelling, is_csv=True)
    values = given
    if values is None and isinstance(source, FolderSource):
        values = read_shared_labels(source.folder)
    if values is None and (values := source.labels()) is None:
        return None
    distinct, index = distinct_labels(values, len(source))
    is_numbered = not any(isinstance(label, str) for label in distinct)
    listed = source.class_names if given is None and is_numbered else None
    if listed and 0 <= distinct[0] <= distinct[-1] < len(listed) == len(set(listed)):
        return _read_named_numbers({n: str(listed[n]) for n in distinct}, index, catalogue)
    if origin != "code" and is_numbered:
        return _read_number_labels(distinct, index, catalogue, is_frame=origin == "frame")
    if origin != "code" or not makes_classes:
        return _read_text_labels(distinct, index, spelling, is_csv=False)
    beside = {*distinct}
    meant = [spelling.read_name(x, beside) if isinstance(x, str) else x for x in distinct]
    labels = Labels(distinct, [*map(Reading, meant)], index)
    _check_placeholders(labels, is_csv=False)
    return labels


def _read_text_labels(
    given: list[Any], index: np.ndarray, spelling: Spelling, *, is_csv: bool
) -> Labels:
    """Resolves labels that came as text from folders or files, where a number may be a name."""

    def read(label: Label) -> Reading:
        if not isinstance(label, str) or label == NO_CLASS:
            return Reading(POOL if label == NO_CLASS else label)
        return spelling.read_data(label, is_csv=is_csv, beside=beside)

    beside = {*given}
    labels = Labels(given, [*map(read, given)], index)
    _check_placeholders(labels, is_csv=is_csv)
    if not is_csv or spelling.has_numbers_as_names:
        return labels
    numbers = [parse_whole_number(tidy_text(text)) for text in given]
    if None in numbers:
        return labels
    return Labels(given, [Reading(number) for number in numbers if number is not None], index)


def _check_placeholders(labels: Labels, *, is_csv: bool) -> None:
    """Refuses a new name that stands for a missing label.

    "NA" and "None" can be names, but not among whole numbers. In a CSV file, "NA" is how R and
    others write a missing value, so only "None" can be one there.
    """
    pairs = zip(labels.given, labels.readings, strict=True)
    words = [
        (place, text)
        for place, (text, reading) in enumerate(pairs)
        if isinstance(text, str) and isinstance(reading.label, str) and is_placeholder(text)
    ]
    n_numbers = sum(parse_whole_number(tidy_text(str(label))) is not None for label in labels.given)
    is_among_numbers = n_numbers + len(words) == len(labels.given) and (n_numbers or is_csv)
    for place, text in words:
        if is_among_numbers or (is_csv and tidy_text(text).lower() != "none"):
            error = missing_label_error(
                "labels", np.flatnonzero(labels.index == place).tolist(), text
            )
            remedy = f", or write name:{text} if it is a class" * bool(is_csv and tidy_text(text))
            raise ValueError(f"{error}{remedy}")


def _read_number_labels(
    numbers: list[int], index: np.ndarray, catalogue: Catalogue, *, is_frame: bool
) -> Labels:
    """Resolves a column of whole numbers, which may be names such as "1" that pandas parsed.

    The column is read as that of a CSV file. But a DataFrame may come from `Learner.records`, whose
    numbers are ids.
    """
    spelling = spelling_of(catalogue)
    named = [spelling.named_by(number) for number in numbers]
    clashes = [n for n, classes in zip(numbers, named, strict=True) if classes - {n}]
    may_be_ids = is_frame and {*numbers} <= catalogue.taken
    if not clashes or (may_be_ids and not all(named)):
        return Labels([*numbers], [*map(Reading, numbers)], index)
    labels = _read_text_labels([*map(str, numbers)], index, spelling, is_csv=True)
    if not may_be_ids:
        return labels
    doubt = (
        f"{clashes[0]} may be an id, or the class of that name; give the column as labels: whole "
        "numbers for ids, or text for names"
    )
    return replace(labels, readings=[reading._replace(doubt=doubt) for reading in labels.readings])


def _read_named_numbers(names: dict[int, str], index: np.ndarray, catalogue: Catalogue) -> Labels:
    """Resolves numbers that come with class names. Each data set counts from 0, so names decide."""
    spelling, beside = spelling_of(catalogue), {*names.values()}
    readings = [spelling.read_data(name, is_csv=False, beside=beside) for name in names.values()]
    is_new = [isinstance(reading.label, str) for reading in readings]
    if all(is_new) and not {*names} & catalogue.taken:
        return Labels([*names.values()], [*map(Reading, names)], index, names)
    unnamed = {*catalogue.answers} - {*catalogue.discovered} - {*dict(catalogue.names)}
    for place, (number, name) in enumerate(names.items()):
        if is_new[place] and number in unnamed:
            readings[place] = Reading(
                number,
                f"{name!r} has the number {number} in its data set, and may be class {number} or "
                "a new one; rename that class to what it is called, or give the names as labels",
            )
    return Labels([*names.values()], readings, index)


def _assign_ids(labels: list[Label], first_free: int) -> tuple[np.ndarray, dict[int, str]]:
    """Gives each new name an id. Returns the id of each label, and the new names by their ids."""
    first_free = max([first_free, *(n + 1 for n in labels if not isinstance(n, str))])
    new = dict(enumerate(dict.fromkeys(x for x in labels if isinstance(x, str)), first_free))
    ids: dict[Label, int] = {name: number for number, name in new.items()}
    return np.array([ids.get(label, label) for label in labels], np.int64), new


def read_task_ids(
    source: Source, given: Array | None, catalogue: Catalogue
) -> tuple[np.ndarray | None, dict[int, str]]:
    """Returns each row's id, known or new, and the names that come with new ones.

    The ids are None where there are no labels, and a user's classifier is to give them. An image
    that a shared folder has in no class gets POOL.
    """
    has_classifier = isinstance(catalogue, ClassifierCatalogue)
    if has_classifier and given is None and _cannot_have_labels(source):
        return None, {}
    labels = read_labels(source, given, catalogue, makes_classes=True)
    if labels is None and has_classifier:
        return None, {}
    if labels is None:
        raise ValueError("expected either labels or n_classes, and the input has no labels")
    if doubts := [reading.doubt for reading in labels.readings if reading.doubt]:
        raise ValueError(f"the label {doubts[0]}")
    pairs = zip(labels.given, (reading.label for reading in labels.readings), strict=True)
    numbers = {
        label
        for text, label in pairs
        if isinstance(label, int) and parse_whole_number(tidy_text(str(text))) == label
    }
    if min(numbers, default=0) < 0:
        raise ValueError(f"labels has {min(numbers)}; expected ids of 0 or more")
    if numbers - catalogue.taken and (found := sorted(numbers & {*catalogue.discovered})):
        raise ValueError(
            f"labels has the ids {found}, which were given to discovered classes, beside new ids; "
            "use other ids, and merge two that are one class; or give those rows in a call alone"
        )
    ids, names = _assign_ids([reading.label for reading in labels.readings], catalogue.next_id)
    return ids[labels.index], names | labels.names


def _cannot_have_labels(source: Source) -> bool:
    """Returns whether the source cannot hold labels, as a folder with no subfolder cannot."""
    if isinstance(source, FolderSource):
        return all(len(file.parts) == 1 for file in source.folder.files)
    return not source.has_labels


def predict_labels(state: State, source: Source, batch: KeyedRows) -> np.ndarray:
    """Returns the learner's predictions for the source's rows. A row in a class keeps that class.

    A learner with a classifier need not have learned anything.
    """
    classifier, parts = state.classifier, []
    n_logits = len(state.catalogue.learned) + (classifier.n_classes if classifier else 0)
    for rows in row_blocks(len(batch), n_logits):
        logits = classifier.logits(source, rows, state.framing) if classifier else None
        if logits is not None and not state.catalogue.learned:
            parts.append(logits.argmax(1))
            continue
        outputs = state.model.outputs(batch.rows[rows])
        if logits is not None:
            outputs = ClassifierOutputs(outputs.features, outputs.logits, logits)
        parts.append(state.predict_ids(outputs).cpu())
    held = state.catalogue.answers_of(state.ledger.labels_of(batch.keys))
    return np.where(held >= 0, held, torch.cat(parts).numpy())


def read_verdict_ids(
    columns: Mapping[str, tuple[Array, int]],
    catalogue: Catalogue,
    proposed: Collection[int],
    names: Mapping[int, str],
    original_ids: Collection[int] = (),
) -> tuple[list[np.ndarray], dict[int, str]]:
    """Resolves the labels that a user gave to a discovery.

    Args:
        columns: For each argument, by its name in error messages, the labels and how many are
            expected.
        proposed: The proposed ids.
        names: The names of proposed classes.
        original_ids: The ids among the discovery's own labels. They pass here, even if their
            classes have gone since.

    Returns:
        The ids of each column, and the new names by their ids.
    """
    spelling = spelling_of(catalogue, {number: names.get(number) for number in proposed})
    valid = {*catalogue.taken, *proposed, POOL, JUNK}
    listed = [distinct_labels(given, count, name) for name, (given, count) in columns.items()]
    beside = {label for distinct, _ in listed for label in distinct}

    def read(label: Label, keeps_types: bool) -> Label:
        if isinstance(label, str) and not keeps_types and parse_whole_number(label) in valid:
            return JUNK if label == str(JUNK) else spelling.read_edit(label)
        if isinstance(label, str):
            return spelling.read_name(label, beside)
        if label not in valid and label not in original_ids:
            raise ValueError(
                f"the label {label} is no known or proposed id; expected one of those, a name, -1 "
                f"or JUNK. The proposed ids are {sorted(proposed)}"
            )
        return label

    meant = [
        read(label, _keeps_types(given))
        for (given, _), (distinct, _) in zip(columns.values(), listed, strict=True)
        for label in distinct
    ]
    ids, new = _assign_ids(meant, max([catalogue.next_id - 1, *proposed]) + 1)
    parts = np.split(ids, np.cumsum([len(distinct) for distinct, _ in listed])[:-1])
    return [part[index] for part, (_, index) in zip(parts, listed, strict=True)], new
