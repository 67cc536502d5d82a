"""A draft and notes of an older format are upgraded as they are read."""

import shutil
from collections import Counter

from helpers import FIXTURES
from reviewing import Tab, held

import ucl_fast as uf


def test_a_draft_and_notes_of_format_1_go_on(tmp_path):
    """One Apply took an edit of the table and two steps, and a third step waits."""
    folder = shutil.copytree(FIXTURES / "review-1", tmp_path / "model")
    tab = Tab(workspace := uf.Workspace(folder))
    assert tab.overview["steps"] == ["Name Proposal 4 fox"]
    tab.do("apply")
    sizes = Counter(held(workspace).values())
    assert (sizes["owl"], sizes["fox"], sizes[1]) == (19, 18, 71)
    tab.do("undo_change")
    tab.do("undo_change")
    assert len(tab.overview["steps"]) == 4 and workspace.load().classes == [0, 1, 2]
