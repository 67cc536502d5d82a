"""A request from the page becomes the right step, or is refused with a reason."""

from collections import Counter

import pytest
from reviewing import held


def test_merge_and_split_find_the_two_classes_again(tab):
    first, second = tab.rows("proposal-5"), tab.rows("proposal-6")
    tab.step("move", "proposal-6", to="proposal-5")
    assert tab.rows("proposal-5") == first + second and "proposal-6" not in tab.buckets()
    tab.step("split", "proposal-5", parts=2)
    assert tab.rows("proposal-5") == first and {*tab.rows(*tab.buckets("made"))} == {*second}
    tab.step("put back", *tab.buckets("made"))
    assert tab.rows("proposal-6") == second and not tab.buckets("made")


def test_a_merge_into_a_known_class_makes_no_class(tab, workspace):
    tab.step("move", "proposal-5", to="known-1")
    tab.do("apply")
    assert Counter(held(workspace).values())["ant"] == 103 and 5 not in workspace.load().classes


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"action": "name", "name": "cat"}, "cat is a known class"),
        ({"action": "name", "name": "taken"}, "another group is called taken"),
        ({"action": "name", "name": "a" * 201}, "201 characters"),
        ({"action": "name", "name": "a\x00"}, "control character"),
        ({"action": "name", "name": 3}, "expected text"),
        ({"action": "name", "name": "x", "bucket": "known-0"}, "not a group"),
        ({"action": "verdict", "verdict": "maybe"}, "expected one of"),
        ({"action": "verdict", "verdict": "reject", "bucket": "watch-1"}, "only a proposal"),
        ({"action": "move", "to": "nowhere"}, "no group or class 'nowhere'"),
        ({"action": "move", "to": "outliers"}, "cannot be moved"),
        ({"action": "move", "to": "junk", "rows": ["12"]}, "not in Proposal 5"),
        ({"action": "move", "to": "junk", "rows": [12]}, "ids as text"),
        ({"action": "move", "to": "junk", "rows": []}, "no image"),
        ({"action": "split", "parts": 1}, "cannot be split in 1"),
        ({"action": "put back"}, "none of these"),
        ({"action": "paint"}, "no action 'paint'"),
    ],
)
def test_a_bad_step_is_refused(tab, body, reason):
    tab.step("name", "proposal-6", name="taken")
    response = tab.send("step", **{"bucket": "proposal-5", **body})
    assert response.status_code == 400 and reason in response.json["error"]
    assert len(tab.look()["steps"]) == 1
