"""The pages in Chromium. Every test fails if its page logs anything, opens a dialog or asks for any other file."""

import contextlib
import dataclasses
import shutil

import pytest

import written
from cegrpo.report import fragments, page, results, viewer
from cegrpo.rollout import dump
from cegrpo.runtime.workdir import Workdir
from cegrpo.tasks.geometry.reward import GEOMETRY
from examples import TRACE
from written import BAD, GOOD, INVALID, PREFIX, RIGHT, WRONG, fork, group, pieces, png

pytestmark = pytest.mark.slow

FLAGS = "gpu quic background-networking component-update sync"
HOSTILE = "\"'></div></style></script><img src=x onerror=alert(1)><script>alert(1)</script>{{ 7 * 7 }}&lt;"
CITING = '<action type="reference">\n2: A, B, C, D = (0, 0), (8, 0), (8, 6), (0, 6)\n</action>\n'


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the playwright package")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in FLAGS.split())]
        with contextlib.closing(driver.chromium.launch(executable_path=chromium, args=flags)) as browser:
            yield browser


@pytest.fixture
def visit(browser, tmp_path):
    """Opens HTML as a file. `tab.noise` is what must not happen."""
    with contextlib.ExitStack() as stack:

        def visit(html, **options):
            (file := tmp_path / "page.html").write_text(html, encoding="utf-8")
            tab = stack.enter_context(contextlib.closing(browser.new_context(offline=True, **options))).new_page()
            tab.noise = noise
            for event in ("console", "pageerror", "dialog"):
                tab.on(event, lambda what: noise.append(str(what)))
            tab.on("request", lambda request: request.url == file.as_uri() or noise.append(request.url))
            tab.goto(file.as_uri())
            return tab

        noise = []
        yield visit
    assert noise == []


def hostile():
    response = TRACE.replace("halves", HOSTILE).replace("# ∠ABC", f"# {HOSTILE}").replace("Join", HOSTILE)
    branches = [(response, RIGHT), (HOSTILE, dataclasses.replace(INVALID, error=HOSTILE))]
    return group("", branches, HOSTILE, question=HOSTILE, choices=(HOSTILE,))


@pytest.fixture(scope="module")
def report(tmp_path_factory, sandbox):
    changed = group(PREFIX, [(CITING + GOOD, RIGHT), (BAD, WRONG), ("<think>AO", INVALID)], "changed", png(), True)
    steps = [[changed], [group(PREFIX, [(GOOD, RIGHT)] * 2, "tied")], [hostile()]]
    return page.run(written.run(tmp_path_factory.mktemp("run") / "<b>run", steps), sandbox)


def test_the_filters_and_the_keyboard_choose_a_tree(visit, report):
    tab = visit(report)

    def state():
        return tab.locator(".chips label:visible").count(), tab.locator(".shown:visible h3").all_inner_texts()

    assert state() == (3, ["Step 1"])
    tab.get_by_role("radio").first.focus()
    tab.keyboard.press("ArrowRight")
    assert state() == (3, ["Step 2"])
    tab.get_by_label("Outcome changed").press("Space")
    assert state() == (2, ["Step 1"])
    tab.get_by_role("radio").first.press("ArrowRight")
    assert state() == (2, ["Step 3"])
    tab.get_by_label("Forked from a prefix").check()
    assert state() == (1, ["Step 1"])


def test_a_fork_shows_its_pictures_branches_and_cited_lines(visit, report):
    tab = visit(report)
    tree = tab.locator(".shown:visible")

    def lines(selector):
        return [line.get_attribute("data-line") for line in tree.locator(selector).all()]

    assert tree.locator("img").evaluate_all("all => all.map(image => image.naturalWidth > 0)") == [True, True]
    for parts in (tree.locator("img"), tree.locator(".branch")):
        assert len({part.bounding_box()["y"] for part in parts.all()}) == 1
    first, _, last = tree.locator(".branch").all_inner_texts()
    assert all(text in first for text in ("✓ right", "reward 1.30 · advantage +1.00", "valid actions 100%", "0.500"))
    assert all(text in last for text in ("✗ invalid", "<think> is never closed", "<think>AO", "Cut off"))
    assert "entropy 0.250" in tree.locator(".prefix").inner_text()
    colours = tree.locator(".block").evaluate_all("all => all.map(block => getComputedStyle(block).borderLeftColor)")
    assert len(set(colours)) == 5  # The four kinds of event, and what is none.

    assert (lines(".cited"), lines(".lit")) == (["2", "6", "7"], [])
    tree.locator(".branch [data-cites]").hover()
    assert lines(".lit") == ["2"]
    tree.locator(".prefix [data-cites]").focus()
    assert lines(".lit") == ["6", "7"]


def test_hostile_text_stays_text_and_the_policy_would_stop_it_anyway(visit, report):
    tab = visit(report, viewport={"width": 360, "height": 700})
    tab.get_by_role("radio").last.check()
    assert tab.locator("h1").inner_text() == "<b>run"
    for selector in (".question", "li", "header .quiet", ".line:last-child", ".prose", ".untagged", ".wrong .quiet"):
        assert any(HOSTILE in text for text in tab.locator(f".shown:visible {selector}").all_inner_texts()), selector
    assert (tab.locator("script").count(), tab.locator("[onerror]").count()) == (1, 0)
    assert tab.evaluate("document.documentElement.scrollWidth") == 360

    with tab.expect_console_message(lambda message: "Content Security Policy" in message.text):
        tab.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'ran = true'}))")
    assert tab.evaluate("window.ran") is None
    tab.noise.pop()


def test_fragments_can_share_a_page_that_has_no_policy_and_leave_its_style_alone(visit):
    tree = fragments.tree(dump.record(hostile(), pieces, GEOMETRY.spans), image=png())
    alone = fragments.trace(TRACE, score=RIGHT, question=HOSTILE)
    tab = visit(f'<!doctype html><meta charset="utf-8"><p class="cited block">Mine</p>{tree}{tree}{alone}')
    assert tab.locator(".question").all_inner_texts() == [HOSTILE] * 3
    assert tab.locator("script, [id], [onerror]").count() == 0
    backgrounds = tab.locator(".cited").evaluate_all("all => all.map(line => getComputedStyle(line).backgroundColor)")
    assert [colour == "rgba(0, 0, 0, 0)" for colour in backgrounds] == [True] + [False] * 6


def test_a_sweeps_page_has_each_methods_curves_and_each_runs_trees(visit, tmp_path, sandbox, monkeypatch):
    monkeypatch.setattr(viewer, "Sandbox", lambda **limits: contextlib.nullcontext(sandbox))
    for share in (0.0, 0.5):
        for seed in (0, 1):
            steps = [[fork(name=f"{share}/{seed}")]] * 2
            written.run(tmp_path / "sweep" / f"{share}-{seed}", steps, seed=seed, rl={"prefix_share": share})
    figures, _ = results.report(Workdir(tmp_path / "sweep"))
    assert (tmp_path / "sweep" / "report.html").read_text(encoding="utf-8") == page.comparison(figures)
    figures["groups"][1]["label"], figures["warnings"] = HOSTILE, [HOSTILE]
    tab = visit(page.comparison(figures))
    assert tab.locator(".warnings li").all_inner_texts() == [HOSTILE]
    assert HOSTILE in tab.locator("tbody th").all_inner_texts()
    for axis in ("generated tokens", "optimizer steps", "seconds"):
        chart = tab.get_by_alt_text(f"Validation accuracy against {axis}")
        assert chart.evaluate("image => image.naturalWidth") > 0
        assert chart.locator("..").locator("figcaption span").all_inner_texts() == [" GRPO 25%", f" {HOSTILE} 25%"]
    tab.locator("select").select_option(f"{HOSTILE}, seed 1")
    assert tab.locator(".chips label:visible").count() == 2
    assert "0.5/1" in tab.locator(".shown:visible header").inner_text()
