"""Writes Label Studio's tasks and interface, and reads its exports: JSON, JSON-MIN, CSV and TSV."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ucl_fast.workspace.exchange.annotations import Annotation
from ucl_fast.workspace.exchange.listing import Listing, UniqueNames, describe_entry, rate_label

IMAGE_FOLDER = "images"
IMAGE_FIELD, _CLASS, _NEW_CLASS, _PROPOSAL_NAME = "image", "class", "new_class", "proposal_name"
_NOT_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def write_tasks(out: Path, listing: Listing, files: Sequence[str]) -> dict[str, int]:
    """Writes config.xml and tasks.json, and returns the label that each title stands for."""
    titles = listing.make_titles()
    unused = UniqueNames(*titles.values())

    def make_unique(title: str, clean: str) -> str:
        return title if clean == title else unused.take(clean)

    # Label Studio would read $x in a choice as a field of the task. So a choice is shown without
    # its $, and has the real title as its alias, which is what gets exported.
    aliases = {label: make_unique(t, _NOT_IN_XML.sub("_", t)) for label, t in titles.items()}
    shown = {label: make_unique(alias, alias.replace("$", "_")) for label, alias in aliases.items()}
    choices = {shown[label]: aliases[label] for label in titles}
    (out / "config.xml").write_bytes(
        _build_interface(choices, has_proposals=bool(listing.proposed))
    )
    tasks = []
    for file, entry in zip(files, listing.entries, strict=True):
        chosen = {"choices": [aliases[entry.label]]}
        result = {"from_name": _CLASS, "to_name": IMAGE_FIELD, "type": "choices", "value": chosen}
        prediction: dict[str, Any] = {"model_version": "ucl-fast", "result": [result]}
        if (score := rate_label(entry)) is not None:
            prediction["score"] = score
        data = {
            IMAGE_FIELD: f"/data/local-files/?d={IMAGE_FOLDER}/{quote(file)}",
            **describe_entry(entry, titles),
        }
        tasks.append({"data": data, "predictions": [prediction]})
    (out / "tasks.json").write_text(json.dumps(tasks) + "\n", encoding="ascii")
    return {title: label for texts in (shown, aliases) for label, title in texts.items()}


def _build_interface(choices: Mapping[str, str], *, has_proposals: bool) -> bytes:
    """Returns the labelling interface as XML. `choices` maps each shown text to its alias."""
    view = Element("View")
    SubElement(view, "Image", name=IMAGE_FIELD, value=f"${IMAGE_FIELD}", maxHeight="45vh")
    listed = SubElement(view, "Choices", name=_CLASS, toName=IMAGE_FIELD, choice="single")
    for shown, alias in choices.items():
        SubElement(
            listed, "Choice", {"value": shown} | ({"alias": alias} if alias != shown else {})
        )
    fields = {_NEW_CLASS: "Or a new class for this image"}
    if has_proposals:
        fields[_PROPOSAL_NAME] = "A name for the chosen proposal, and so for all its images"
    for name, heading in fields.items():
        SubElement(view, "Header", value=heading, size="5")
        SubElement(
            view, "TextArea", name=name, toName=IMAGE_FIELD, maxSubmissions="1", editable="true"
        )
    indent(view)
    return tostring(view) + b"\n"


def read_tasks(tasks: Sequence[Mapping[str, Any]]) -> Iterator[Annotation]:
    """Reads a JSON export. A task that was skipped, or only has a draft, gives no annotation."""
    for task in tasks:
        for annotation in task.get("annotations", ()):
            if annotation.get("was_cancelled"):
                continue
            fields: dict[str, list[str]] = {}
            for result in annotation["result"]:
                fields.setdefault(result.get("from_name"), []).extend(
                    _parse_field(result.get("value"))
                )
            yield from _annotate(
                task["id"], annotation.get("id"), task["data"][IMAGE_FIELD], fields
            )


def read_rows(rows: Sequence[Mapping[str, Any]]) -> Iterator[Annotation]:
    """Reads a JSON-MIN, CSV or TSV export, which has a row for each annotation."""
    for row in rows:
        fields = {
            name: _parse_field(row.get(name)) for name in (_CLASS, _NEW_CLASS, _PROPOSAL_NAME)
        }
        yield from _annotate(row.get("id"), row.get("annotation_id"), row[IMAGE_FIELD], fields)


def _parse_field(value: Any) -> list[str]:
    """Returns the texts in a field. In a table, a field with several texts is a cell of JSON."""
    if isinstance(value, str) and value.startswith(('{"choices":', '{"text":', '["')):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        value = value.get("choices", value.get("text"))
    values = value if isinstance(value, list) else [value]
    return [str(text) for text in values if text is not None and str(text).strip()]


def _annotate(
    task: object, number: object, image: str, fields: Mapping[str, list[str]]
) -> Iterator[Annotation]:
    """Yields each class that was given. A typed class overrules the choice, which is prefilled."""
    location = f"task {task} (annotation {number})" if number else f"task {task}"
    names = fields.get(_PROPOSAL_NAME)
    no_choice = ["novel"] if names else []  # so that a name without a proposal is reported
    for title in fields.get(_NEW_CLASS) or fields.get(_CLASS) or no_choice:
        for name in names or [""]:
            yield Annotation(location, unquote(image), title, proposal_name=name)
