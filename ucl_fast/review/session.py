"""Runs a review, and keeps its learner, discovery and draft in step with the folder on disk."""

import contextlib
import hashlib
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ucl_fast.learner.access import accept_reviewed, snapshot_of
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty import previews
from ucl_fast.learner.novelty.discovery import Discovery, fetch_rows, is_current, is_pending
from ucl_fast.review import actions
from ucl_fast.review.draft_view import DraftView
from ucl_fast.review.initial_groups import InitialGroups
from ucl_fast.review.plan import Plan, build_plan
from ucl_fast.review.thumbnails import Thumbnails
from ucl_fast.store.lock import lock_folder
from ucl_fast.workspace.corrections import CorrectionLog, Corrections
from ucl_fast.workspace.discovery_files import DiscoveryFiles
from ucl_fast.workspace.draft import DRAFT_FILE, AppliedRound, Draft, Step, read_draft
from ucl_fast.workspace.workspace import Workspace

_WATCHED_FILES = ("learner.json", "discovery.json", "discovery.csv", DRAFT_FILE)
# So many steps can be undone without replaying the draft. A view of 50,000 moved rows takes 3 MB.
_CACHED_VIEWS = 16


class OutdatedRevision(Exception):
    """The page that sent a request has not seen the latest change."""


@dataclass(frozen=True, kw_only=True)
class ReviewState:
    """Holds all that the page shows at one moment.

    A change makes a new state, so a reader needs no lock.

    Attributes:
        revision: The id of this state. A request to change it must quote it.
        is_current: Whether the learner is unchanged since the discovery, but for accepting it.
        is_pending: Whether the discovery is current, and none of it was accepted yet.
        can_regroup: Whether the classes are still those that the discovery was made with.
        table_backup: If discovery.csv was changed, the name that regrouping would keep it under.
        table_problem: Why discovery.csv cannot be read, if it cannot.
        change_to_redo: The change to the learner that was undone here last, if nothing has
            happened since.
    """

    learner: Learner
    found: Discovery
    thumbnails: Thumbnails
    draft: Draft
    view: DraftView
    plan: Plan
    revision: str
    is_current: bool
    is_pending: bool
    can_regroup: bool
    table_backup: str | None
    table_problem: str
    change_to_redo: str | None


class _UndoneChange(NamedTuple):
    """Holds the learner and the draft as they were before a change was undone."""

    learner: Learner
    draft: Draft


class ReviewSession:
    """Carries out the page's requests on a learner's folder. Several threads may call it.

    Each method that changes something takes the `revision` that the page last saw, raises
    `OutdatedRevision` if that is not the latest, and saves its change before it returns.

    Attributes:
        state: The review as it is now.
    """

    state: ReviewState

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.folder = workspace, workspace.folder
        self._files = DiscoveryFiles(self.folder)
        self._change_lock = threading.RLock()
        self._compute_lock = threading.Lock()  # only one thread runs the model at a time
        self._loaded_stats: object = None  # with None, the next refresh reads the folder again
        self._overlaps_key: object = None
        self._overlaps: dict[str, dict[int, float]] = {}
        self._undone_changes: list[_UndoneChange] = []
        self._earlier_views: deque[DraftView] = deque(maxlen=_CACHED_VIEWS)
        self._load()

    def refresh(self) -> ReviewState:
        """Returns the state, after reading the folder again if another program has changed it."""
        with self._change_lock:
            if self._stat_files() != self._loaded_stats:
                self._undone_changes = []
                self._load()
            return self.state

    def take_step(self, revision: object, request: Mapping[str, Any]) -> Step:
        """Adds the requested step to the draft, and returns it."""
        with self._editing(revision) as state:

            def split(rows: list[int], n_parts: int) -> list[list[int]]:
                with self._compute_lock:
                    return previews.split_rows(state.learner, state.found, rows, n_parts)

            step = actions.build_step(state.view, request, split)
            _check_images_readable(state, step)
            # An undone edit of the table is a decision to ignore it, which a new step must keep.
            self._push_step(step, [old for old in state.draft.undone if old.from_table])
            return step

    def undo_step(self, revision: object) -> Step:
        """Takes the last step out of the draft, and returns it."""
        with self._editing(revision, allow_stale=True) as state:
            if not state.draft.steps:
                raise ValueError("the draft has no step to undo")
            *steps, last = state.draft.steps
            draft = replace(state.draft, steps=steps, undone=[*state.draft.undone, last])
            cached = self._earlier_views
            self._save_draft(draft, cached[-1] if cached else DraftView(state.view.initial, steps))
            if cached:  # only now, since the save may fail
                cached.pop()
            return last

    def redo_step(self, revision: object) -> Step:
        """Puts the last undone step back in the draft, and returns it."""
        with self._editing(revision, allow_stale=True) as state:
            if not state.draft.undone:
                raise ValueError("the draft has no step to redo")
            *undone, step = state.draft.undone
            self._push_step(step, undone)
            return step

    def apply(self, revision: object) -> str:
        """Makes the draft one change to the learner, and says how many classes that added."""
        with self._editing(revision) as state:
            plan = state.plan
            problems = [text for _, text in plan.problems]
            if state.table_problem:
                problems.append(state.table_problem)
            if problems:
                raise ValueError("; ".join(problems))
            if not (plan.items or state.is_pending):
                raise ValueError("there is nothing to apply")
            self._loaded_stats, self._undone_changes = None, []
            with self._compute_lock, self.workspace.editing() as learner:
                accept_reviewed(learner, state.found, plan.labels, plan.names)
                self._record_round(state, learner)
            self._load(learner)
            count = len({*learner.classes} - {*state.learner.classes})
            return "1 new class" if count == 1 else f"{count} new classes"

    def regroup(self, revision: object, request: Mapping[str, Any]) -> str:
        """Groups the batch at the request's `fineness`, and says how many proposals there are.

        The request's `discard` covers only work that the page has shown, since any later work
        has changed the revision.
        """
        if type(fineness := request.get("fineness")) not in (int, float):
            raise ValueError(f"fineness is {fineness!r}; expected a number")
        with self._editing(revision):
            with self._compute_lock:
                learner, found = self.workspace.regroup(
                    request["fineness"], discard_edits=request.get("discard") is True
                )
            self._undone_changes = []
            self._load(learner)
            count = len(found.new_classes)
            return "1 proposal" if count == 1 else f"{count} proposals"

    def undo_change(self, revision: object) -> str:
        """Undoes and describes the learner's last change. An Apply's steps return to the draft."""
        with self._editing(revision, allow_stale=True) as state:
            with self._compute_lock, self.workspace.editing() as learner:
                change = learner.undo()
            self._undone_changes.append(_UndoneChange(state.learner, state.draft))
            self._load(learner)
            return change.what

    def redo_change(self, revision: object) -> str:
        """Redoes and describes the change to the learner that `undo_change` undid last."""
        with self._editing(revision, allow_stale=True):
            if not self._undone_changes:
                raise ValueError("there is no change to redo")
            learner, draft = self._undone_changes[-1]
            with self._compute_lock:
                draft.save(self.folder)
                learner.save(self.folder, overwrite=True)  # the folder is as the undo left it
            self._undone_changes.pop()
            self._load(learner)
            return learner.history[-1].what

    def estimate_overlaps(self, state: ReviewState) -> dict[str, dict[int, float]]:
        """Returns the share of each known class that each group to be learned would take."""
        view = state.view
        groups = {k: view.list_rows(k) for k, b in view.groups.items() if b.verdict == "learn"}
        if not groups or not state.is_current:
            return {}
        with self._compute_lock:
            if self._overlaps_key != (key := (view.initial, groups)):
                self._overlaps = previews.estimate_taken_shares(state.learner, state.found, groups)
                self._overlaps_key = key
            return self._overlaps

    def wait_until_idle(self) -> None:
        """Blocks until any change or estimate that is under way has ended."""
        with self._change_lock, self._compute_lock:
            pass

    @contextlib.contextmanager
    def _editing(self, revision: object, *, allow_stale: bool = False) -> Iterator[ReviewState]:
        """Locks the session and the folder, and yields the state that `revision` names.

        Args:
            allow_stale: Goes on even if the learner has changed since the discovery.
        """
        with self._change_lock, lock_folder(self.folder):
            if (state := self.refresh()).revision != revision:
                raise OutdatedRevision
            if not (state.is_current or allow_stale):
                raise ValueError("the learner has changed since this discovery; discover again")
            yield state

    def _push_step(self, step: Step, undone: list[Step]) -> None:
        """Saves the draft with one more step, and with these steps left to redo."""
        draft, view = self.state.draft, self.state.view
        draft = replace(draft, steps=[*draft.steps, step], undone=undone)
        self._save_draft(draft, view.with_step(step))
        self._earlier_views.append(view)

    def _save_draft(self, draft: Draft, view: DraftView) -> None:
        """Saves a draft, and makes it and its view the state."""
        draft.save(self.folder)
        self._loaded_stats, self._undone_changes = self._stat_files(), []
        self.state = replace(
            self.state,
            draft=draft,
            view=view,
            plan=build_plan(view),
            revision=_hash_stats(self._loaded_stats),
            change_to_redo=None,
        )

    def _record_round(self, state: ReviewState, learner: Learner) -> None:
        """Saves that the learner's latest change applied the draft, before the learner is saved.

        Both records count only once the saved learner has that change. So a kill in between
        neither loses the draft nor applies it twice.
        """
        draft = state.draft
        table = {int(row): label for row, label in draft.table.items()}
        CorrectionLog(self._files, state.found, learner).record(Corrections(from_table=table))
        change = snapshot_of(learner).timeline.latest_id
        applied = AppliedRound(steps=draft.steps, change=change, table=draft.table, kept=draft.kept)
        emptied = replace(draft, steps=[], undone=[], table={}, kept=state.plan.kept)
        replace(emptied, rounds=[*draft.rounds, applied]).save(self.folder)

    def _stat_files(self) -> list[tuple[str, int, int, int]]:
        """Returns the name, inode, time and size of each file that the state is read from."""
        stats = []
        for name in _WATCHED_FILES:
            with contextlib.suppress(FileNotFoundError):
                stat = (self.folder / name).stat()
                stats.append((name, stat.st_ino, stat.st_mtime_ns, stat.st_size))
        return stats

    def _load(self, learner: Learner | None = None) -> None:
        """Reads the state from the folder. `learner` is the saved one, if the caller has it."""
        self._loaded_stats = None
        self._earlier_views.clear()
        stats, learner = self._stat_files(), learner or self.workspace.load()
        found, snapshot = self._files.load(), snapshot_of(learner)
        draft = read_draft(self.folder) or Draft(found.token)
        if draft.token != found.token:
            draft = draft.start_next(found.token)
        is_draft_changed = draft.restore_undone_rounds(snapshot.timeline)
        initial = InitialGroups(learner, found, self.workspace.drift_marks(), draft.kept)
        is_discovery_current, table_problem = is_current(found, snapshot.started_state), ""
        try:
            if is_discovery_current:
                edits = CorrectionLog(self._files, found, learner).read_unapplied().from_table
                is_draft_changed |= _merge_table_edits(draft, initial, edits)
        except ValueError as error:
            table_problem = str(error)
        if is_draft_changed:
            with lock_folder(self.folder):
                if self._stat_files() != stats:  # another program wrote in between
                    return self._load()
                draft.save(self.folder)
                stats = self._stat_files()
        view, files, undone = DraftView(initial, draft.steps), self._files, self._undone_changes
        self.state = ReviewState(
            learner=learner,
            found=found,
            thumbnails=Thumbnails(snapshot.started_state, found, initial.files),
            draft=draft,
            view=view,
            plan=build_plan(view),
            revision=_hash_stats(stats),
            is_current=is_discovery_current,
            is_pending=is_pending(found, snapshot.started_state),
            can_regroup=is_current(found, replace(snapshot.started_state, accepted="")),
            table_backup=files.choose_backup_path().name if files.is_table_changed() else None,
            table_problem=table_problem,
            change_to_redo=undone[-1].learner.history[-1].what if undone else None,
        )
        self._loaded_stats = stats


def _check_images_readable(state: ReviewState, step: Step) -> None:
    """Raises now if Apply could not read an image that the step moves out of a known class.

    Only a learner that trains needs the image. Any other keeps the features.
    """
    learner_state, initial = snapshot_of(state.learner).started_state, state.view.initial
    if learner_state.keeps_features:
        return
    moved = (row for verb, key, rows in step.edits if verb == "move" and key for row in rows)
    if learned := [row for row in moved if initial.buckets[initial.key_of[row]].kind == "known"]:
        fetch_rows(state.found, learner_state, learned)


def _merge_table_edits(
    draft: Draft, initial: InitialGroups, edits: Mapping[int, int | str]
) -> bool:
    """Adds a step for what has changed in discovery.csv. Returns whether the draft changed."""
    if (table := {str(row): label for row, label in edits.items()}) == draft.table:
        return False
    if not draft.has_work:  # the old steps may have been accepted from the command line since
        draft.steps, draft.undone, draft.table = [], [], {}
    if rows := [row for row in table | draft.table if table.get(row) != draft.table.get(row)]:
        changed = {int(row): table.get(row) for row in rows}
        draft.steps.append(actions.build_table_step(DraftView(initial, draft.steps), changed))
    draft.table = table
    return True


def _hash_stats(stats: object) -> str:
    return hashlib.sha256(repr(stats).encode()).hexdigest()[:16]
