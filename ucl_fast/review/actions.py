"""Turns a request from the page into a step of the draft, or refuses it with a reason."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from ucl_fast.data.label_text import fold_text
from ucl_fast.learner.state.ledger import JUNK
from ucl_fast.review.draft_view import DraftView, format_images
from ucl_fast.workspace.buckets import GROUP_KINDS, JUNKED, REMOVED, Bucket
from ucl_fast.workspace.draft import Step

Splitter: TypeAlias = Callable[[list[int], int], list[list[int]]]
"""A splitter clusters row ids into the given number of parts."""

_MAX_NAME_LENGTH = 200
_MAX_PARTS = 20
_VERDICT_TEXTS = {
    "learn": "Learn {}",
    "later": "Leave {} for later",
    "reject": "Reject {}",
    "junk": "Mark {} as junk",
}


def build_step(view: DraftView, request: Mapping[str, Any], splitter: Splitter) -> Step:
    """Returns the step for a request's `action` on its `bucket`.

    An action on images takes the request's `rows`, or with none the whole bucket.

    Raises:
        ValueError: If the request is malformed, or cannot be honoured. The page shows the message.
    """
    action, key = request.get("action"), _check_key(view, request.get("bucket"))
    bucket = view.buckets[key]
    if action in ("name", "verdict") and not bucket.is_group:
        raise ValueError(f"{bucket.display_name} is not a group")
    if action == "name":
        return _name_group(key, bucket, _check_name(view, request.get("name"), key))
    if action == "verdict":
        return _set_verdict(key, bucket, str(request.get("verdict")))
    rows = _select_rows(view, key, request.get("rows"))
    if action == "move":
        return _move(view, key, rows, _check_key(view, request.get("to")))
    if action == "put back":
        return _put_back(view, rows)
    if action == "group":
        return _split_off(view, key, rows, _check_name(view, request.get("name", ""), None))
    if action == "split":
        return _split(view, bucket, rows, request.get("parts"), splitter)
    raise ValueError(f"there is no action {action!r}")


def build_table_step(view: DraftView, changed: Mapping[int, int | str | None]) -> Step:
    """Returns the step for edits to discovery.csv.

    Args:
        changed: Each row's new label, or None where an earlier edit was taken out.
    """
    keys: dict[int | str | None, str | None] = {None: None, -1: REMOVED, JUNK: JUNKED}
    for key, bucket in view.buckets.items():
        if bucket.kind in ("proposal", "known"):
            keys[bucket.label] = key
    keys |= {bucket.name: key for key, bucket in view.groups.items() if bucket.name}
    keys |= {name: f"known-{label}" for label, name in view.initial.names.items()}
    by_label: dict[int | str | None, list[int]] = {}
    for row, label in changed.items():
        by_label.setdefault(label, []).append(row)
    if unknown := [label for label in by_label if label not in keys and not isinstance(label, str)]:
        raise ValueError(f"discovery.csv has the class {unknown[0]}, which does not exist")
    new_classes = [(str(label), rows) for label, rows in by_label.items() if label not in keys]
    edits = [["move", keys[label], rows] for label, rows in by_label.items() if label in keys]
    edits += _make_groups(view, None, new_classes)
    what = f"Take the edits to {format_images(len(changed))} from discovery.csv"
    return Step(what, edits, from_table=True)


def _name_group(key: str, bucket: Bucket, name: str) -> Step:
    """Names a group and marks it to be learned. An empty name removes the one that it has."""
    if not name:
        return Step(f"Take the name from {bucket.display_name}", [["set", key, {"name": ""}]])
    return Step(f"Name {bucket.title} {name}", [["set", key, {"name": name, "verdict": "learn"}]])


def _set_verdict(key: str, bucket: Bucket, verdict: str) -> Step:
    if verdict not in _VERDICT_TEXTS:
        raise ValueError(f"verdict is {verdict!r}; expected one of {', '.join(_VERDICT_TEXTS)}")
    if verdict == "reject" and bucket.kind != "proposal":
        raise ValueError("only a proposal can be rejected; remove the images, or junk them")
    what = _VERDICT_TEXTS[verdict].format(bucket.display_name)
    return Step(what, [["set", key, {"verdict": verdict}]])


def _move(view: DraftView, key: str, rows: list[int], target_key: str) -> Step:
    """Moves rows. A named group that is merged into an unnamed one passes its name on."""
    source, target = view.buckets[key], view.buckets[target_key]
    if target.kind not in (*GROUP_KINDS, "known", REMOVED, JUNKED) or target_key == key:
        raise ValueError(
            f"images cannot be moved from {source.display_name} to {target.display_name}"
        )
    edits: list[list[Any]] = [["move", target_key, rows]]
    is_merge = target.is_group and len(rows) == view.count_rows(key)
    if is_merge and source.name and not target.name:
        edits.append(["set", target_key, {"name": source.name, "verdict": source.verdict}])
        edits.append(["set", key, {"name": ""}])
    images = _describe_rows(view, key, rows)
    to_bin = {REMOVED: f"Remove {images}", JUNKED: f"Mark {images} as junk"}
    return Step(to_bin.get(target.kind, f"Move {images} to {target.display_name}"), edits)


def _put_back(view: DraftView, rows: list[int]) -> Step:
    if not (moved := [row for row in rows if row in view.moved]):
        raise ValueError("none of these images was moved")
    return Step(f"Put back {format_images(len(moved))}", [["move", None, moved]])


def _split_off(view: DraftView, key: str, rows: list[int], name: str) -> Step:
    """Moves rows to a new group."""
    edits = _make_groups(view, view.buckets[key], [(name, rows)])
    _, _, fields = edits[0]
    return Step(f"Move {_describe_rows(view, key, rows)} to {name or fields['title']}", edits)


def _split(
    view: DraftView, bucket: Bucket, rows: list[int], n_parts: object, splitter: Splitter
) -> Step:
    """Clusters rows. The largest cluster stays, and each other one becomes a new group."""
    if type(n_parts) is not int or not 2 <= n_parts <= min(_MAX_PARTS, len(rows)):
        raise ValueError(
            f"{format_images(len(rows))} cannot be split in {n_parts!r}; expected 2 to "
            f"{_MAX_PARTS} parts, and no more parts than images"
        )
    parts = sorted(filter(None, splitter(rows, n_parts)), key=len, reverse=True)
    if len(parts) < 2:
        raise ValueError("these images are too much alike to be split")
    edits = _make_groups(view, bucket, [("", part) for part in parts[1:]])
    return Step(f"Split {bucket.display_name} in {len(parts)}", edits)


def _make_groups(
    view: DraftView, source: Bucket | None, parts: Sequence[tuple[str, list[int]]]
) -> list[list[Any]]:
    """Returns the edits that make a group of each name and rows, which come from `source`."""
    edits: list[list[Any]] = []
    first_number = 1 + sum(bucket.kind == "made" for bucket in view.buckets.values())
    for number, (name, rows) in enumerate(parts, first_number):
        near = (source or view.buckets[view.initial.key_of[rows[0]]]).near
        verdict = "later" if source and source.verdict == "later" and not name else "learn"
        key = f"made-{secrets.token_hex(4)}"
        fields = {"title": f"Group {number}", "name": name, "verdict": verdict, "near": near}
        edits += [["make", key, fields], ["move", key, rows]]
    return edits


def _describe_rows(view: DraftView, key: str, rows: list[int]) -> str:
    if len(rows) < view.count_rows(key):
        return format_images(len(rows))
    return f"all of {view.buckets[key].display_name}"


def _check_key(view: DraftView, key: object) -> str:
    if not isinstance(key, str) or key not in view.buckets:
        raise ValueError(f"there is no group or class {key!r}")
    return key


def _select_rows(view: DraftView, key: str, ids: object) -> list[int]:
    """Returns the bucket's rows that `ids` lists as text, or with None all, in their order."""
    rows = view.list_rows(key)
    if ids is not None:
        if not isinstance(ids, list) or not all(isinstance(text, str) for text in ids):
            raise ValueError("rows is not a list of ids as text")
        wanted = {int(text) if text.isdecimal() else text for text in ids}
        rows = [row for row in rows if row in wanted]
        if len(rows) < len(wanted):
            raise ValueError(f"some of those images are not in {view.buckets[key].display_name}")
    if not rows:
        raise ValueError("no image was given")
    return rows


def _check_name(view: DraftView, text: object, key: str | None) -> str:
    """Returns the trimmed name, unless a known class or a group other than `key` has it."""
    if not isinstance(text, str):
        raise ValueError(f"name is {text!r}; expected text")
    if not (name := text.strip()):
        return name
    if len(name) > _MAX_NAME_LENGTH:
        raise ValueError(
            f"the name has {len(name)} characters; expected at most {_MAX_NAME_LENGTH}"
        )
    if any(c < " " or "\ud800" <= c <= "\udfff" for c in name):
        raise ValueError("the name has a control character or half a character")
    if fold_text(name) in map(fold_text, view.initial.names.values()):
        raise ValueError(f"{name} is a known class; move the images to it, or choose another name")
    other_names = (b.name for other, b in view.groups.items() if b.name and other != key)
    if fold_text(name) in map(fold_text, other_names):
        raise ValueError(f"another group is called {name}; merge the two, or choose another name")
    return name
