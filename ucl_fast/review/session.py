"""A review in progress: it keeps a folder's learner, discovery and draft in step with the disk."""

import contextlib
import hashlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ucl_fast.learner.access import accept_reviewed, snapshot_of
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty import discover as discovering
from ucl_fast.learner.novelty import previews
from ucl_fast.review import actions
from ucl_fast.review.draft_view import Board
from ucl_fast.review.plan import Plan, plan_of
from ucl_fast.review.thumbnails import Thumbnails
from ucl_fast.store.files import locked
from ucl_fast.workspace import draft as drafts
from ucl_fast.workspace.discovery_files import Corrections, DiscoveryFiles
from ucl_fast.workspace.places import Homes
from ucl_fast.workspace.workspace import Workspace


class Outdated(Exception):
    """The page that asked has not seen the latest change."""


@dataclass(frozen=True)
class View:
    """All that the page shows at one moment. A change makes a new one, so readers take no lock."""

    learner: Learner
    found: discovering.Discovery
    thumbnails: Thumbnails
    draft: drafts.Draft
    board: Board
    plan: Plan
    revision: str
    is_current: bool
    is_pending: bool
    can_regroup: bool
    """Whether the classes are still those that the discovery was made with."""
    spare: str | None
    """If discovery.csv was changed, the file that a regrouping would keep it as."""
    table_problem: str
    """Why discovery.csv cannot be read, if it cannot."""
    redo: str | None
    """The change to the learner that this page undid last, if nothing has happened since."""


class _Undone(NamedTuple):
    """The learner and the draft before a change was undone."""

    learner: Learner
    draft: drafts.Draft


class Desk:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.folder = workspace, workspace.folder
        self._files = DiscoveryFiles(self.folder)
        self._seen: object = None
        """The stamps of the files that `view` shows."""
        self._changing, self._computing = threading.RLock(), threading.Lock()
        self._taken: tuple[object, dict[str, dict[int, float]]] = None, {}
        self._undone: list[_Undone] = []
        self._load()

    def refreshed(self) -> View:
        """With what other programs have done to the folder meanwhile."""
        with self._changing:
            if self._stamps() != self._seen:
                self._undone = []
                self._load()
            return self.view

    def step(self, revision: object, asked: Mapping[str, Any]) -> drafts.Step:
        with self._editing(revision) as view:

            def split(rows: list[int], count: int) -> list[list[int]]:
                with self._computing:
                    return previews.split_rows(view.learner, view.found, rows, count)

            step = actions.step_for(view.board, asked, split)
            _check_readable(view, step)
            undone = [old for old in view.draft.undone if old.from_table]  # see has_work
            draft = replace(view.draft, steps=[*view.draft.steps, step], undone=undone)
            self._keep(draft, view.board.after(step))
            return step

    def undo(self, revision: object) -> drafts.Step:
        with self._editing(revision, even_stale=True) as view:
            if not (steps := view.draft.steps):
                raise ValueError("the draft has no step to undo")
            self._keep(
                replace(view.draft, steps=steps[:-1], undone=[*view.draft.undone, steps[-1]])
            )
            return steps[-1]

    def redo(self, revision: object) -> drafts.Step:
        with self._editing(revision, even_stale=True) as view:
            if not (undone := view.draft.undone):
                raise ValueError("the draft has no step to redo")
            steps = [*view.draft.steps, undone[-1]]
            self._keep(replace(view.draft, steps=steps, undone=undone[:-1]))
            return undone[-1]

    def apply(self, revision: object) -> str:
        """Makes the draft one change to the learner, and says how many classes that added."""
        with self._editing(revision) as view:
            plan, old = view.plan, view.draft
            if problems := [text for _, text in plan.problems] + [
                *filter(None, [view.table_problem])
            ]:
                raise ValueError("; ".join(problems))
            if not (plan.lines or view.is_pending):
                raise ValueError("there is nothing to apply")
            self._seen, self._undone = None, []  # so that the folder is read again after a failure
            with self._computing, self.workspace.editing() as learner:
                accept_reviewed(learner, view.found, plan.labels, plan.names)
                # Noted before the learner's save. They count only once that has the change.
                table = {int(row): label for row, label in old.table.items()}
                self._files.note_applied(view.found, learner, Corrections(table))
                done = drafts.Round(
                    old.steps, snapshot_of(learner).timeline.latest_id, old.table, old.kept
                )
                emptied = replace(old, steps=[], undone=[], table={}, kept=plan.kept)
                replace(emptied, rounds=[*old.rounds, done]).save(self.folder)
            self._load(learner)
            count = len({*learner.classes} - {*view.learner.classes})
            return f"{count} new class" + "es" * (count != 1)

    def regroup(self, revision: object, asked: Mapping[str, Any]) -> str:
        """Turns the dial, and says how many proposals there are now.

        `discard` covers only the work that the page has shown, since later work is a new revision.
        """
        if type(fineness := asked.get("fineness")) not in (int, float):
            raise ValueError(f"fineness is {fineness!r}; expected a number")
        with self._editing(revision):
            with self._computing:
                learner, found = self.workspace.regroup(
                    asked["fineness"], discard_edits=asked.get("discard") is True
                )
            self._undone = []
            self._load(learner)
            return f"{len(found.new_classes)} proposal" + "s" * (len(found.new_classes) != 1)

    def take_back(self, revision: object) -> str:
        """Undoes the learner's last change. If that was a draft, its steps return."""
        with self._editing(revision, even_stale=True) as view:
            with self._computing, self.workspace.editing() as learner:
                change = learner.undo()
            self._undone.append(_Undone(view.learner, view.draft))
            self._load(learner)
            return change.what

    def take_again(self, revision: object) -> str:
        """Redoes the change to the learner that `take_back` undid last."""
        with self._editing(revision, even_stale=True):
            if not self._undone:
                raise ValueError("there is no change to redo")
            learner, draft = self._undone[-1]
            with self._computing:
                draft.save(self.folder)
                learner.save(self.folder, overwrite=True)  # the folder is as the undo left it
            self._undone.pop()
            self._load(learner)
            return learner.history[-1].what

    def taken(self, view: View) -> dict[str, dict[int, float]]:
        """For each group that is to be learned, the share that it would take of known classes."""
        board = view.board
        groups = {k: board.rows(k) for k, p in board.groups().items() if p.verdict == "learn"}
        if not groups or not view.is_current:
            return {}
        with self._computing:
            if self._taken[0] != (key := (board.homes, groups)):
                self._taken = key, previews.taken_from_known(view.learner, view.found, groups)
            return self._taken[1]

    def wait(self) -> None:
        """Until the change or the preview that is under way has ended."""
        with self._changing, self._computing:
            pass

    @contextlib.contextmanager
    def _editing(self, revision: object, even_stale: bool = False) -> Iterator[View]:
        with self._changing, locked(self.folder):
            if (view := self.refreshed()).revision != revision:
                raise Outdated
            if not (view.is_current or even_stale):
                raise ValueError("the learner has changed since this discovery; discover again")
            yield view

    def _stamps(self) -> list[tuple[str, int, int, int]]:
        stamps = []
        for name in ("learner.json", "discovery.json", "discovery.csv", drafts.FILE):
            with contextlib.suppress(FileNotFoundError):
                stat = (self.folder / name).stat()
                stamps.append((name, stat.st_ino, stat.st_mtime_ns, stat.st_size))
        return stamps

    def _load(self, learner: Learner | None = None) -> None:
        self._seen = None  # so that a failure is tried again
        seen, learner = self._stamps(), learner or self.workspace.load()
        found, state = self._files.load(), snapshot_of(learner).begun
        draft = drafts.read(self.folder) or drafts.Draft(found.token)
        draft = draft if draft.token == found.token else draft.for_another(found.token)
        has_changed = draft.follow(snapshot_of(learner).timeline)
        homes = Homes(learner, found, self.workspace.drift_marks(), draft.kept)
        is_current, table_problem = discovering.is_current(found, state), ""
        try:
            if is_current:
                has_changed |= _take_table(draft, homes, self._files.waiting(found, learner).table)
        except ValueError as error:
            table_problem = str(error)
        if has_changed:
            with locked(self.folder):
                if self._stamps() != seen:
                    return self._load()
                draft.save(self.folder)
                seen = self._stamps()
        board = Board(homes, draft.steps)
        self.view = View(
            learner,
            found,
            Thumbnails(state, found, homes.files),
            draft,
            board,
            plan_of(board),
            revision=_revision(seen),
            is_current=is_current,
            is_pending=discovering.is_pending(found, state),
            can_regroup=discovering.is_current(found, replace(state, accepted="")),
            spare=self._files.spare_path().name if self._files.is_changed() else None,
            table_problem=table_problem,
            redo=self._undone[-1].learner.history[-1].what if self._undone else None,
        )
        self._seen = seen

    def _keep(self, draft: drafts.Draft, board: Board | None = None) -> None:
        board = board or Board(self.view.board.homes, draft.steps)
        draft.save(self.folder)
        self._seen, self._undone = self._stamps(), []
        plan, revision = plan_of(board), _revision(self._seen)
        self.view = replace(
            self.view, draft=draft, board=board, plan=plan, revision=revision, redo=None
        )


def _check_readable(view: View, step: drafts.Step) -> None:
    """A learner that trains reads a learned image again to move it. Better to fail now."""
    state, homes = snapshot_of(view.learner).begun, view.board.homes
    moved = (row for verb, key, rows in step.edits if verb == "move" and key for row in rows)
    held = [row for row in moved if homes.places[homes.of[row]].kind == "known"]
    if held and not state.keeps_features:
        discovering.rows_of(view.found, state, held)


def _take_table(draft: drafts.Draft, homes: Homes, edits: Mapping[int, int | str]) -> bool:
    """Makes a step of what has changed in discovery.csv. True if anything has."""
    if (table := {str(row): label for row, label in edits.items()}) == draft.table:
        return False
    if not draft.has_work:  # as after an accept from the command line
        draft.steps, draft.undone, draft.table = [], [], {}
    if rows := [row for row in table | draft.table if table.get(row) != draft.table.get(row)]:
        changed = {int(row): table.get(row) for row in rows}
        draft.steps.append(actions.table_step(Board(homes, draft.steps), changed))
    draft.table = table
    return True


def _revision(stamps: object) -> str:
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]
