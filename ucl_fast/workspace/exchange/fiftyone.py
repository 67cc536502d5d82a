"""Writes a dataset for FiftyOne, and reads the kinds of dataset that it exports."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ucl_fast.workspace.exchange.annotations import Annotation
from ucl_fast.workspace.exchange.listing import Listing, describe_entry, rate_label

IMAGE_FOLDER = "data"
IMAGE_FIELD = "filepath"
_NO_LABEL = "_unlabeled"
_LABEL_COLUMNS = ("label", "ground_truth", "ground_truth.label")


def write_dataset(out: Path, listing: Listing, files: Sequence[str]) -> dict[str, int]:
    """Writes a FiftyOneImageClassificationDataset, and returns the label of each title."""
    titles = listing.make_titles()
    numbers = {label: number for number, label in enumerate(titles)}
    labels = {
        Path(file).stem: {
            "label": numbers[entry.label],
            "confidence": rate_label(entry),
            "attributes": describe_entry(entry, titles),
        }
        for file, entry in zip(files, listing.entries, strict=True)
    }
    values = {"classes": list(titles.values()), "labels": labels}
    (out / "labels.json").write_text(json.dumps(values) + "\n", encoding="ascii")
    return {title: label for label, title in titles.items()}


def read_labels(values: Mapping[str, Any]) -> Iterator[Annotation]:
    """Reads the labels.json of a FiftyOneImageClassificationDataset."""
    for image, field in values["labels"].items():
        for classification in field if isinstance(field, list) else [field]:
            label = classification["label"] if isinstance(classification, dict) else classification
            if isinstance(label, int) and values.get("classes"):
                label = values["classes"][label]
            yield from _annotate(image, label)


def read_samples(samples: Sequence[Mapping[str, Any]]) -> Iterator[Annotation]:
    """Reads the samples of a FiftyOneDataset, with their tags and those of their labels."""
    fields = {
        name
        for sample in samples
        for name, value in sample.items()
        if isinstance(value, dict) and value.get("_cls") in ("Classification", "Classifications")
    }
    if len(fields) > 1:
        raise ValueError(
            f"it has classes in the fields {', '.join(sorted(fields))}; export only the one that "
            "counts, with select_fields"
        )
    for sample in samples:
        for field in filter(None, map(sample.get, fields)):
            for classification in field.get("classifications", [field]):
                tags = [*sample.get("tags", ()), *classification.get("tags", ())]
                yield from _annotate(sample[IMAGE_FIELD], classification.get("label"), tags)


def read_rows(rows: Sequence[Mapping[str, str]]) -> Iterator[Annotation]:
    """Reads the labels.csv of a CSVDataset."""
    for row in rows:
        columns = [name for name in row if name in _LABEL_COLUMNS or name.endswith(".label")]
        if len(columns) != 1:
            raise ValueError(
                f"it has the columns {', '.join(row)}; expected one of labels, such as "
                "ground_truth.label"
            )
        yield from _annotate(row[IMAGE_FIELD], row[columns[0]], row.get("tags", "").split(","))


def read_tree(root: Path, files: Sequence[Path]) -> Iterator[Annotation]:
    """Reads an ImageClassificationDirectoryTree. A class with a slash is a nested folder."""
    for file in files:
        if (title := file.parent.relative_to(root).as_posix()) not in (".", _NO_LABEL):
            yield from _annotate(file.name, title)


def _annotate(image: str, label: object, tags: Sequence[str] = ()) -> Iterator[Annotation]:
    """Yields an annotation for the image, unless its label is empty."""
    if label is not None and str(label).strip():
        yield Annotation(image.rpartition("/")[2], image, str(label), tags=tags)
