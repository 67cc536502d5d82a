"""In a browser, the page does what it says, however fast or carelessly it is used."""

import time

import pytest
from browsing import answer, entry, idle, opened, press, served
from helpers import blobs
from playwright.sync_api import expect
from reviewing import held, nested

import ucl_fast as uf
from ucl_fast.cli import main
from ucl_fast.review.session import ReviewSession
from ucl_fast.workspace.reports.summaries import tabulate_classes


@pytest.fixture
def slow_steps(monkeypatch):
    step = ReviewSession.take_step
    monkeypatch.setattr(ReviewSession, "take_step", lambda *given: time.sleep(0.7) or step(*given))


def apply(page):
    """Returns the dialog's lines."""
    page.keyboard.press("Control+Enter")
    expect(page.locator("#yes")).to_be_focused()
    lines = [text.split("\n")[0] for text in page.locator("#question li").all_inner_texts()]
    press(page, "Enter")
    expect(page.locator("#saved")).to_have_text("Applied")
    return lines


def sizes(workspace, *labels):
    return [*map([*held(workspace).values()].count, labels)]


def visit(page, key):
    entry(page, key).click()
    idle(page)


def ask_to_undo(page):
    page.get_by_role("button", name="History").click()
    page.get_by_role("button", name="Undo the learner's last change").dblclick()
    expect(page.locator("#question-title")).to_have_text("Undo this change to the learner?")


def test_numbers_can_be_names(page, workspace):
    visit(page, "proposal-6")
    press(page, "Space", "Shift+ArrowRight", "Shift+ArrowRight", "s")
    answer(page, "n", "#name", "1")
    page.locator(".bucket", has_text="Group 1").click()
    idle(page)
    answer(page, "n", "#name", "2")
    visit(page, "watch-1")
    answer(page, "n", "#name", "-2")
    apply(page)
    assert sizes(workspace, "1", "2", "-2", "ant", "bee", "junk") == [27, 3, 9, 60, 60, 0]
    origins = {name: origin for name, _, origin, _ in tabulate_classes(workspace.load())}
    assert origins["2"] == origins["-2"] == "discovered"
    expect(page.locator(".bucket", has_text="-2").locator(".count")).to_have_text("9")


def test_strays_of_a_merged_proposal_stay_removed(page, workspace):
    visit(page, "proposal-6")
    press(page, "Space", "Shift+ArrowRight", "r")
    answer(page, "m", "#query", "Proposal 5")
    assert apply(page)[:2] == ["Learn Proposal 5 from 71 images", "Remove 2 images to the pool"]
    expect(page.locator(".bucket[data-drop^=proposal]")).to_have_count(0)
    expect(entry(page, "removed")).to_contain_text("2")
    assert workspace.accept().learned.classes == [] and sizes(workspace, 5) == [71]


def test_later_stays_later_without_its_strays(page, workspace):
    visit(page, "proposal-6")
    answer(page, "n", "#name", "next week")
    press(page, "Space", "Shift+ArrowRight", "r", "w")
    assert "Leave next week for later, 28 images" in apply(page)
    page.reload()
    expect(entry(page, "proposal-6")).to_contain_text("next week28")
    expect(entry(page, "proposal-6").locator(".chip")).to_have_text("later")
    assert workspace.accept().learned.classes == []
    workspace.accept(classes=[6])
    assert sizes(workspace, "next week") == [28]


@pytest.mark.usefixtures("slow_steps")
def test_names_that_are_typed_ahead(page):
    page.keyboard.type("ncastle\n]nbex")
    page.keyboard.press("Backspace")
    page.keyboard.type("d\n]ntractor\n")
    idle(page)
    expect(page.locator(".bucket b")).to_have_text(["castle", "bed", "tractor"])
    page.keyboard.type("[w n")
    page.keyboard.type("wreck\n")
    idle(page)
    expect(page.locator(".bucket b")).to_have_text(["castle", "bed", "wreck", "tractor"])


@pytest.mark.usefixtures("slow_steps")
def test_a_name_that_is_typed_during_a_save(page):
    page.keyboard.press("w")
    page.locator("#name").click()
    page.keyboard.type("a fox in a box", delay=120)
    press(page, "Enter")
    expect(entry(page, "proposal-5")).to_contain_text("a fox in a box")
    expect(entry(page, "proposal-5").locator(".chip")).to_have_text("learn")


def test_undo_of_the_learner_names_the_change_asks_and_can_be_redone(page, workspace):
    answer(page, "n", "#name", "tiger")
    apply(page)
    applied = held(workspace)
    ask_to_undo(page)
    expect(page.locator("#question")).to_contain_text("accept 115 rows")
    page.get_by_role("button", name="Undo it").click()
    idle(page)
    ask_to_undo(page)
    expect(page.locator("#question")).to_contain_text("learn 300 rows")
    expect(page.locator("#question .warning")).to_contain_text("did not make that change")
    press(page, "Escape")
    assert len(workspace.load().classes) == 5
    ask_to_undo(page)
    page.get_by_role("button", name="Undo it").click()
    idle(page)
    assert workspace.load().classes == []
    for _ in range(2):
        page.get_by_role("button", name="History").click()
        page.locator("#question").get_by_role("button", name="Redo").click()
        idle(page)
    assert held(workspace) == applied
    expect(page.locator("#saved")).to_have_text("Applied")


def test_undo_warns_first_of_a_review_that_cannot_come_back(page, workspace, capsys):
    answer(page, "n", "#name", "tiger")
    apply(page)
    workspace.discover(blobs(range(5), 4, 2)[0])
    page.reload()
    ask_to_undo(page)
    expect(page.locator("#question .warning")).to_contain_text("it cannot come back")
    assert main(["undo", str(workspace.folder)]) == 1 and sizes(workspace, "tiger") == [43]
    assert "names and corrections would be lost" in capsys.readouterr().err
    assert main(["undo", str(workspace.folder), "--discard-edits"]) == 0


def test_a_new_name_that_is_part_of_another(page, workspace):
    answer(page, "n", "#name", "sunflower")
    press(page, "]", "Space", "Shift+ArrowRight")
    answer(page, "n", "#query", "flower")
    press(page, "Space")
    answer(page, "n", "#query", "CAT")
    apply(page)
    assert sizes(workspace, "sunflower", "flower", "cat") == [43, 2, 61]


def test_the_dialog_says_that_a_class_goes(page, workspace):
    visit(page, "known-1")
    page.get_by_role("button", name="Learned").click()
    press(page, "Control+a", "r")
    assert "Drop the class ant, since no image is left" in apply(page)
    assert "ant" not in workspace.load().names.values()


def test_a_name_outlives_a_merge_and_a_refusal(page):
    answer(page, "n", "#name", "tiger")
    answer(page, "m", "#query", "Proposal 6")
    expect(entry(page, "proposal-6")).to_contain_text("tiger73")
    answer(page, "n", "#name", "Cat")
    expect(page.locator("#toast")).to_contain_text("Not done: Cat is a known class")
    press(page, "]", "[")
    expect(page.locator("#name")).to_have_value("Cat")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#question")).to_contain_text("Proposal 6 could not be named Cat")
    press(page, "Escape")
    press(page, "n")
    page.keyboard.press("End")
    page.keyboard.type("fish\n")
    idle(page)
    expect(entry(page, "proposal-6")).to_contain_text("Catfish")


def test_a_name_outlives_another_tabs_step(context, url):
    first, second = opened(context, url), opened(context, url)
    press(first, "]", "w")
    answer(second, "n", "#name", "tiger")
    expect(second.locator("#toast")).to_contain_text("another tab")
    expect(second.locator("#name")).to_have_value("tiger")
    press(second, "n", "Enter")
    expect(entry(second, "proposal-5")).to_contain_text("tiger")


CUT_OFF = """elements => elements.filter(element => {
  const box = element.getBoundingClientRect(), pane = element.closest("body > *").getBoundingClientRect();
  const isClipped = element.scrollWidth > element.clientWidth + 1;
  return box.width && (isClipped || box.right > Math.min(pane.right, innerWidth) + 1);
}).map(element => element.textContent)"""  # noqa: E501


@pytest.mark.parametrize("width", [900, 640])
def test_a_narrow_window_cuts_off_no_name_or_button(page, width):
    page.set_viewport_size({"width": width, "height": 720})
    parts = page.locator("button, .bucket .label > :first-child, #name, footer label")
    assert parts.count() > 30 and parts.evaluate_all(CUT_OFF) == []
    assert page.locator("#grid").bounding_box()["height"] > 200


def test_the_dial_keeps_the_focus(context, tmp_path):
    (workspace := uf.Workspace(tmp_path / "new")).discover(nested()[0])
    with served(workspace) as url:
        page = opened(context, url)
        page.get_by_label("Fineness").focus()
        press(page, "ArrowRight", "ArrowRight")
        press(page, "ArrowRight")
        expect(page.locator("#fineness-value")).to_have_text("+1.5")


def test_a_bad_cell_in_the_table_is_shown_beside_the_review(context, workspace):
    table = workspace.folder / "discovery.csv"
    table.write_bytes((whole := table.read_bytes()).replace(b"\n3,5,", b"\n3,99,"))
    with served(workspace) as url:
        page = opened(context, url)
        expect(page.locator("#notices")).to_contain_text("line 5: no class has the id or the name")
        expect(page.locator("#about")).to_contain_text("43 images")
        page.keyboard.press("Control+Enter")
        expect(page.locator("#question")).to_contain_text("line 5")
        expect(page.locator("#yes")).to_be_hidden()
        table.write_bytes(whole)
        page.reload()
        idle(page)
        apply(page)
