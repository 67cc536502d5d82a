"""The review page works in a real browser."""

import re
import signal
import subprocess
import sys

import pytest
from browsing import answer, columns, drag, entry, idle, opened, press, selected, served, tile
from playwright.sync_api import expect
from reviewing import NAMES, held, nested

import ucl_fast as uf


def test_a_weeks_review_by_keyboard(page, workspace):
    before, n_rare = held(workspace), len(workspace.last_discovery().watch[0].rows)
    answer(page, "n", "#name", "<b>rex</b>")
    expect(entry(page, "proposal-5")).to_contain_text("<b>rex</b>")
    expect(page.locator("#overlap")).to_have_text("Nothing from the known classes.")
    press(page, "]", "]", "[")
    press(page, "Space", "Shift+ArrowRight", "j")
    press(page, "Space", "Delete")
    press(page, "Space")
    answer(page, "m", "#query", "onerr")
    expect(page.locator("#about")).to_contain_text("26 images")
    press(page, "Control+z")
    expect(page.locator("#about")).to_contain_text("27 images")
    press(page, "Control+Shift+z", "]")
    expect(page.locator("#about")).to_contain_text("only watched")
    answer(page, "n", "#name", "rare")

    page.keyboard.press("Control+Enter")
    expect(page.locator("#question")).to_contain_text(f"Add 1 image to {NAMES[4]}")
    expect(page.locator("#question")).to_contain_text(f"Learn rare from {n_rare} images")
    press(page, "Enter")
    expect(page.locator("#saved")).to_have_text("Applied")
    now = [*held(workspace).values()]
    assert [*map(now.count, ["<b>rex</b>", 6, "rare", "junk", NAMES[4]])] == [43, 26, n_rare, 2, 61]

    page.get_by_role("button", name="History").click()
    page.get_by_role("button", name="Undo the learner's last change").click()
    page.get_by_role("button", name="Undo it").click()
    expect(page.locator("#saved")).to_have_text("5 steps saved, not applied")
    assert held(workspace) == before


def test_selecting_by_mouse(page):
    entry(page, "proposal-6").click()
    idle(page)
    tile(page, 1).click()
    tile(page, 4).click(modifiers=["Shift"])
    tile(page, 2).click(modifiers=["ControlOrMeta"])
    assert selected(page) == [1, 3, 4]
    n = columns(page)
    drag(page, tile(page, n + 1), tile(page, 2 * n + 2))
    assert selected(page) == [n + 1, n + 2, 2 * n + 1, 2 * n + 2]
    drag(page, tile(page, n + 1), entry(page, "known-2"))
    expect(entry(page, "known-2")).to_contain_text("+4")
    entry(page, "known-2").click()
    expect(page.locator("#grid .moved")).to_have_count(4)
    tile(page, 0).dblclick()
    expect(page.locator("#viewer")).to_contain_text("moved from Proposal 6")
    press(page, "Escape")
    page.get_by_role("button", name="Put back").click()
    expect(entry(page, "known-2")).to_contain_text("+3")


def test_near_copies_are_one_tile(page):
    expect(page.locator("#grid .tile")).to_have_count(40)
    page.locator("#grid .stack").click()
    expect(page.locator("#selected")).to_have_text("4 selected")
    page.get_by_label("Stack near-copies").uncheck()
    expect(page.locator("#grid .tile")).to_have_count(43)


def test_merge_split_and_reject(page):
    answer(page, "m", "#query", "Proposal 6")
    expect(entry(page, "proposal-6")).to_contain_text("73")
    answer(page, "s", "#parts", "2")
    expect(page.locator(".bucket", has_text="Group 1")).to_contain_text("name it")
    page.get_by_role("button", name="Reject", exact=True).click()
    expect(entry(page, "proposal-6")).to_contain_text("rejected")
    page.get_by_role("button", name="Apply…").click()
    expect(page.locator("#question")).to_contain_text("Group 1 needs a name")
    expect(page.locator("#yes")).to_be_hidden()
    page.get_by_role("button", name="Show").click()
    expect(page.locator("#name")).to_have_attribute("placeholder", re.compile("Group 1"))
    answer(page, "n", "#name", "cat")
    expect(page.locator("#toast")).to_contain_text("Not done: cat is a known class")


def test_the_nearest_class_and_a_drift_mark_are_shown(context, url, workspace, monkeypatch):
    monkeypatch.setattr(uf.Workspace, "drift_marks", lambda _: {5: "Like blurred ants."})
    (workspace.folder / "discovery.csv").touch()  # so that the server looks again
    page, near = opened(context, url), workspace.last_discovery().groups[5].nearest_known
    expect(page.locator("#drift")).to_have_text("Possible drift. Like blurred ants.")
    expect(page.locator("#compare")).to_have_value(f"known-{near}")
    image = page.locator("#exemplars img").first
    expect(image).to_have_js_property("naturalWidth", 96)
    row = image.get_attribute("src").removeprefix("images/")
    assert held(workspace)[row] == workspace.load().names[near]


def test_a_second_tab_is_told_and_overwrites_nothing(context, url):
    first, second = opened(context, url), opened(context, url)
    answer(first, "n", "#name", "mine")
    press(second, "x")
    expect(second.locator("#toast")).to_contain_text("Not done: another tab")
    expect(second.locator("#name")).to_have_value("mine")
    expect(entry(second, "proposal-5")).to_contain_text("learn")


def test_only_the_tiles_in_view_exist(context, url):
    listed = {"rows": [*map(str, range(50_000))], "copies": {}, "moved": [0, 0]}
    context.route("**/buckets/proposal-5", lambda route: route.fulfill(json=listed))
    page = opened(context, url)
    press(page, "Space", "Shift+End")
    expect(tile(page, 49_999)).to_be_in_viewport()
    expect(page.locator("#selected")).to_have_text("50,000 selected")
    assert page.locator("#grid .tile").count() < 100


def test_the_command_keeps_the_draft_through_a_reload_and_a_kill(context, workspace):
    command = [sys.executable, "-m", "ucl_fast", "review", str(workspace.folder)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    for stop in (signal.SIGKILL, signal.SIGINT):
        with subprocess.Popen(command, **options) as server:
            try:
                page = opened(context, re.search(r"http\S+", server.stdout.readline())[0])
                if stop == signal.SIGKILL:
                    answer(page, "n", "#name", "kept")
                    page.reload()
                expect(page.locator("#name")).to_have_value("kept")
                server.send_signal(stop)
                said = server.communicate(timeout=60)[0]
            finally:
                server.kill()
        press(page, "x")
        expect(page.locator("#toast")).to_contain_text("the server does not answer")
    assert "the draft is saved" in said and "Traceback" not in said


def proposals(page):
    return page.locator(".bucket[data-drop^=proposal]")


@pytest.fixture
def unlabelled(tmp_path):
    workspace = uf.Workspace(tmp_path / "new")
    workspace.discover(nested()[0], fineness=-2)
    return workspace


def test_the_dial_on_a_learner_with_no_class(context, unlabelled):
    with served(unlabelled) as url:
        page, dial = opened(context, url), "#fineness-value"
        coarse = proposals(page).count()
        expect(page.locator("#comparison")).to_be_hidden()
        expect(page.get_by_role("button", name="Coarser")).to_be_disabled()
        page.get_by_role("button", name="Finer").click()
        expect(page.locator(dial)).to_have_text("-1.5")
        idle(page)
        for key, shown in [("+", "-1"), ("-", "-1.5")]:
            press(page, key)
            expect(page.locator(dial)).to_have_text(shown)
        page.get_by_label("Fineness").press("End")
        idle(page)
        found = unlabelled.last_discovery()
        assert found.fineness == 2 and proposals(page).count() == len(found.new_classes) > coarse
        wanted = [f"{found.confidence[label]:.2f}" for label in found.new_classes]
        expect(page.locator(".confidence")).to_have_text(wanted)
        expect(page.locator("#about")).to_contain_text(f"Confidence {wanted[0]}")
        page.keyboard.press("Control+Enter")
        expect(page.locator("#question")).not_to_contain_text("known classes")
        expect(page.locator("#yes")).to_be_focused()
        press(page, "Enter")
        expect(page.get_by_label("Fineness")).to_be_disabled()
        assert len(unlabelled.load().classes) == len(wanted)


def test_the_dial_asks_before_it_discards_work(page, workspace):
    answer(page, "n", "#name", "tiger")
    page.get_by_label("Fineness").press("End")
    expect(page.locator("#question")).to_contain_text("Name Proposal 5 tiger")
    press(page, "Enter")  # the default is to keep it
    expect(page.get_by_label("Fineness")).to_have_value("0")
    expect(page.locator("#name")).to_have_value("tiger")
    table = workspace.folder / "discovery.csv"
    table.write_bytes(edited := table.read_bytes().replace(b"\r\n", b"\n"))
    page.reload()
    idle(page)
    page.keyboard.press("+")
    expect(page.locator("#question")).to_contain_text("kept as discovery.discarded.csv")
    page.get_by_role("button", name="Discard and regroup").click()
    expect(page.locator("#fineness-value")).to_have_text("+0.5")
    expect(page.locator("#name")).to_have_value("")
    assert (workspace.folder / "discovery.discarded.csv").read_bytes() == edited
