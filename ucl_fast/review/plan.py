"""Lists what Apply does. The dialog shows this list, and the learner is given the same list."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ucl_fast.data.label_text import fold_text
from ucl_fast.learner.labels.spelling import Label
from ucl_fast.learner.state.ledger import JUNK, POOL, REJECTED
from ucl_fast.review.draft_view import DraftView, format_images
from ucl_fast.workspace.buckets import JUNKED, REMOVED, BucketsWithRows


class PlanItem(NamedTuple):
    """Holds one sentence of the dialog, its bucket's key, and the rows that it relabels."""

    key: str
    text: str
    rows: Sequence[int] = ()
    label: Label = POOL
    """The rows get a known or proposed id, a new class's name, POOL, JUNK or REJECTED."""


@dataclass
class Plan:
    """Holds all that applying a draft would do, and what prevents it."""

    items: list[PlanItem] = field(default_factory=list)
    names: dict[int, str] = field(default_factory=dict)
    """The proposals that are learned get these names."""
    kept: BucketsWithRows = field(default_factory=dict)
    """The page goes on showing these afterwards: the groups left for later, and removed rows."""
    problems: list[tuple[str, str]] = field(default_factory=list)
    """Each problem is a bucket's key and a sentence. A plan that has any cannot be applied."""

    @property
    def labels(self) -> dict[int, Label]:
        """Returns the new label of each row that changes."""
        return {row: item.label for item in self.items for row in item.rows}


def build_plan(view: DraftView) -> Plan:
    """Returns what Apply would do with the buckets as they are."""
    plan = Plan()
    name_owners = {fold_text(name): "a known class" for name in view.initial.names.values()}
    for key, bucket in view.groups.items():
        if bucket.verdict == "learn":
            _plan_learning(plan, view, key, name_owners)
        elif bucket.verdict == "later":
            _plan_postponing(plan, view, key)
        else:
            verb, label = ("Reject", REJECTED) if bucket.verdict == "reject" else ("Junk", JUNK)
            rows = view.list_rows(key)
            text = f"{verb} {bucket.display_name}, {format_images(len(rows))}"
            plan.items.append(PlanItem(key, text, rows, label))
    _plan_removals(plan, view)
    if rows := view.list_moved_in(JUNKED):
        plan.items.append(PlanItem(JUNKED, f"Mark {format_images(len(rows))} as junk", rows, JUNK))
    _plan_known_classes(plan, view)
    return plan


def _plan_learning(plan: Plan, view: DraftView, key: str, name_owners: dict[str, str]) -> None:
    """Adds a group as a new class. `name_owners` says what has each name that is in use."""
    bucket, rows = view.buckets[key], view.list_rows(key)
    if bucket.name and (owner := name_owners.get(fold_text(bucket.name))):
        plan.problems.append((key, f"{bucket.name} is the name of {owner}"))
    elif bucket.name:
        name_owners[fold_text(bucket.name)] = "another group too"
    elif bucket.label is None:
        plan.problems.append((key, f"{bucket.title} needs a name to be learned"))
    if bucket.name and bucket.label is not None:
        plan.names[bucket.label] = bucket.name
    label = bucket.name if bucket.label is None else bucket.label
    text = f"Learn {bucket.display_name} from {format_images(len(rows))}"
    plan.items.append(PlanItem(key, text, rows, label))


def _plan_postponing(plan: Plan, view: DraftView, key: str) -> None:
    """Keeps a group on the page. The dialog lists it only if the draft has changed it."""
    bucket, rows = view.buckets[key], view.list_rows(key)
    plan.kept[key] = bucket, rows
    if (bucket, rows) != (view.initial.buckets.get(key), view.initial.rows.get(key)):
        text = f"Leave {bucket.display_name} for later, {format_images(len(rows))}"
        plan.items.append(PlanItem(key, text, view.list_moved_in(key), POOL))


def _plan_removals(plan: Plan, view: DraftView) -> None:
    """Sends removed rows to the pool, but rejects them if they are most of their proposal.

    In the pool, so many of them would be proposed again.
    """
    initial, rows = view.initial, view.list_moved_in(REMOVED)
    plan.kept[REMOVED] = view.buckets[REMOVED], view.list_rows(REMOVED)
    for key, count in Counter(initial.key_of[row] for row in rows).items():
        source = initial.buckets[key]
        if source.kind == "proposal" and 2 * count > len(initial.rows[key]):
            text = f"Reject the {format_images(count)} removed from {source.title}, most of it"
            rejected = [row for row in rows if initial.key_of[row] == key]
            plan.items.append(PlanItem(REMOVED, text, rejected, REJECTED))
            rows = [row for row in rows if initial.key_of[row] != key]
    if rows:
        text = f"Remove {format_images(len(rows))} to the pool"
        plan.items.append(PlanItem(REMOVED, text, rows, POOL))


def _plan_known_classes(plan: Plan, view: DraftView) -> None:
    """Adds the rows that were moved to known classes, and drops the classes that were emptied."""
    known = {key: bucket for key, bucket in view.buckets.items() if bucket.kind == "known"}
    for key, bucket in known.items():
        assert bucket.label is not None
        if rows := view.list_moved_in(key):
            text = f"Add {format_images(len(rows))} to {bucket.title}"
            plan.items.append(PlanItem(key, text, rows, bucket.label))
        elif not view.count_rows(key):
            text = f"Drop the class {bucket.title}, since no image is left"
            plan.items.append(PlanItem(key, text))
    is_any_learned = any(bucket.verdict == "learn" for bucket in view.groups.values())
    if known and not is_any_learned and not any(map(view.count_rows, known)):
        plan.problems.append((next(iter(known)), "No class would be left"))
