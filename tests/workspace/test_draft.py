"""review.json holds a draft exactly, under a checksum."""

from dataclasses import replace

import pytest

from ucl_fast.workspace.buckets import Bucket
from ucl_fast.workspace.draft import DRAFT_FILE, AppliedRound, Draft, Step, read_draft

NAMING = Step('Name "é"', [["set", "watch-1", {"verdict": "learn", "name": '"é"'}]])
MOVING = Step("Move", [["move", None, [2**62, 1]]], from_table=True)
KEPT = {
    "watch-1": (Bucket("watch", "Watched 1", confidence=0.1), [3, 2]),
    "removed": (Bucket("removed", "Removed"), []),
}
DRAFT = Draft(
    token="token",
    steps=[NAMING, MOVING],
    undone=[MOVING],
    rounds=[AppliedRound(steps=[NAMING], change="1-a", table={"9": "owl", "10": 1}, kept=KEPT)],
    table={"9": -1, "10": "fox"},
    kept=KEPT,
    replaced=["0-a"],
)


@pytest.mark.parametrize("draft", [DRAFT, replace(DRAFT, rounds=[], kept=None), Draft("")])
def test_a_draft_is_read_as_it_was_saved_and_in_its_order(tmp_path, draft):
    draft.save(tmp_path)
    again = read_draft(tmp_path)
    assert again == draft
    assert [*again.table] == [*draft.table] and [*(again.kept or ())] == [*(draft.kept or ())]


def test_an_altered_draft_is_refused(tmp_path):
    DRAFT.save(tmp_path)
    path = tmp_path / DRAFT_FILE
    path.write_bytes(path.read_bytes().replace(b"fox", b"cat"))
    with pytest.raises(ValueError, match="checksum is wrong"):
        read_draft(tmp_path)
