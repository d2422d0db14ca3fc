import json
from dataclasses import replace

import pytest
from PIL import Image
from reporting.browser import PLOTTED
from runs import command
from selenium.webdriver import ActionChains, Keys

from covey.data.images import EncodedImage
from covey.token_diff.records import Diff, ScoredText
from covey.token_diff.report import write_diff
from covey.types import Problem

HOSTILE = "</script><img src=x.png onerror='ran=1'><a href=x>%{y}"


def scored(problem, author, tokens, deltas):
    ids, flat = tuple(range(len(tokens))), [0.5] * len(tokens)
    return ScoredText(
        problem_id=problem,
        author=author,
        outcome=float(author == "tuned"),
        prompt=f"prompt of {problem}",
        response="".join(tokens),
        prompt_ids=(9,),
        response_ids=ids,
        tokens=tokens,
        delta_logp=deltas,
        base_logp=[-2.0] * len(tokens),
        tuned_logp=[delta - 2 for delta in deltas],
        **dict.fromkeys(("base_entropy", "tuned_entropy", "kl_tuned_base", "kl_base_tuned"), flat),
        base_top=[[(7, f"base's {id}", 0.25)] for id in ids],
        tuned_top=[[(8, HOSTILE, 0.75)] for _ in ids],
    )


def test_the_diff_page(browser, tmp_path):
    responses = [
        scored("one", "base", ["Well", " no", HOSTILE], [-3.0, 0.0, -0.5]),
        scored("one", "tuned", ["Yes"], [1.5]),
        scored(HOSTILE, "base", ["Second", "!"], [0.0, 2.0]),
    ]
    diff = Diff(base=HOSTILE, tuned="b", responses=responses, shown=3, right_or_wrong=True, spell=lambda _: HOSTILE)
    write_diff(diff, tmp_path / "diff.html")
    browser.open(tmp_path / "diff.html")
    assert "40.0% of the tokens in the base model's samples, and raised that of 100.0%" in browser.texts(".sentence")[0]
    assert browser.run(PLOTTED) == len(browser.texts(".plot")) == 8
    assert browser.texts(".token") == ["Well", " no", HOSTILE, "Yes"]

    paints = browser.run(
        "return [...document.querySelectorAll('.token')].map((e) => getComputedStyle(e).backgroundColor)"
    )
    far, none, near, raised = ([float(n) for n in paint[11:-1].replace("/", "").split()] for paint in paints)
    assert far[3] > near[3] > none[3] == 0
    assert far[0] > far[1] and raised[1] > raised[0]  # red, and green

    ActionChains(browser.driver).move_to_element(browser.find(".token")).perform()
    [tip] = browser.texts(".tip:not([hidden])")
    assert "Δlog p −3.000" in tip and "base's␣0  25.0%" in tip and f"{HOSTILE.replace(' ', '␣')}  75.0%" in tip
    browser.find(".tokens").send_keys(Keys.ARROW_RIGHT)
    assert browser.texts(".chosen") == [" no"] and "base's␣1" in browser.texts(".tip")[0]

    browser.find("[name=next]").send_keys(Keys.ENTER)
    assert browser.texts(".token") == ["Second", "!"] and browser.texts(".prompt dd") == [f"prompt of {HOSTILE}"]
    assert browser.run("return window.ran") is None and browser.texts("img, main a") == []
    assert browser.messages() == [] and browser.requests() == [(tmp_path / "diff.html").as_uri()]


def test_a_ranked_token_a_search_and_a_tap_on_a_phone(browser, tmp_path):
    responses = [
        scored("one", "base", ["Well", " no"], [-1.0, 0.0]),
        scored("two", "base", ["Well", " then", " yes"], [-3.0, 0.5, 2.0]),
        scored("three", "tuned", ["Well", " maybe"], [-2.0, 0.0]),  # beyond those that the page colours
    ]
    spell = ["Well", " then", " yes"].__getitem__
    diff = Diff(base="a", tuned="b", responses=responses, shown=2, right_or_wrong=True, spell=spell)
    write_diff(diff, tmp_path / "diff.html")
    with browser.phone():
        browser.open(tmp_path / "diff.html")
        assert browser.texts(".steps span") == ["−3", "−1", "−0.3", "0", "+0.3", "+1", "+3"]
        paint = [browser.find(selector).get_attribute("style") for selector in (".steps :nth-child(2)", ".token")]
        assert paint[0] == paint[1]

        browser.find("[name=search]").send_keys("LL th ")
        assert browser.texts("output, .found") == ["1 of 1: two", "Well", " then"]
        browser.find("[name=search]").send_keys(Keys.BACKSPACE * 6)
        browser.tap(".token")
        browser.wait_for("!document.querySelector('.tip').hidden")
        assert "Δlog p −1.000" in browser.texts(".tip")[0]
        browser.tap("h1")
        browser.wait_for("document.querySelector('.tip').hidden")

        browser.tap("[aria-label='Chart: Most lowered'] .point")
        browser.wait_for("document.querySelector('.context')")
        assert browser.texts(".context :is(b, .text)") == [
            *("−3.00", "Well then yes", "−2.00", "Well maybe", "−1.00", "Well no")
        ]
        assert browser.texts("div.context small") == ["tuned, three (only in tokens.jsonl)"]
        assert browser.too_wide() == []
        browser.tap("button.context")
        browser.wait_for("document.querySelector('.chosen')")
        assert browser.texts("output, .chosen") == ["2 of 2: two", "Well"] and "−3.000" in browser.texts(".tip")[0]

        second_row = "[aria-label='Chart: Most raised'] .point:nth-child(2)"
        browser.tap(second_row)
        browser.wait_for("document.querySelector('.contexts h3').textContent.includes('then')")
    browser.open(tmp_path / "diff.html")
    point = browser.run("arguments[0].scrollIntoView({block: 'center'}); return arguments[0]", browser.find(second_row))
    ActionChains(browser.driver).click(point).perform()
    assert browser.texts(".contexts h3") == ["␣then in context (most raised first)"] and browser.messages() == []


def test_one_question_about_two_pictures_is_two_prompts(browser, tmp_path):
    responses = [replace(scored(id, "given", ["A"], [1.0]), prompt=f"{'<image>' * 16}What?") for id in "ab"]
    pictures = [EncodedImage.of(Image.new("L", (width, 10))) for width in (20, 30)]
    problems = [Problem(id=id, prompt="", images=(picture,)) for id, picture in zip("ab", pictures, strict=True)]
    diff = Diff(base="a", tuned="b", responses=responses, shown=2, right_or_wrong=False, spell=str)
    write_diff(diff, tmp_path / "diff.html", problems)
    browser.open(tmp_path / "diff.html")
    assert browser.texts(".prompt .text") == ["<image>×16What?"]
    assert browser.find(".images img").get_property("naturalWidth") == 20
    browser.find("[name=next]").send_keys(Keys.ENTER)
    browser.wait_for("document.querySelector('.images img').naturalWidth === 30")


@pytest.mark.parametrize("trained", [0], indirect=True)
def test_the_sweeps_pages_plot_what_was_measured(browser, trained, tmp_path):
    command("replace", trained, "--gates", "random", "--rates", "0.5", "--out", tmp_path)
    _, base, point = map(json.loads, (tmp_path / "replace.jsonl").read_text().splitlines())
    browser.open(tmp_path / "replace.html")
    band, curve, *_ = browser.run("return document.querySelector('.plot').data")
    assert curve["x"] + curve["y"] == pytest.approx([0, point["fired"], base["avg"], point["avg"]], abs=1e-5)
    assert max(band["y"]) == pytest.approx(point["interval"][1], abs=1e-5)
    assert browser.run(PLOTTED) == 2 and browser.messages() == []

    command("extrapolate", trained, "--gamma", "0.5", "--tau", "0", "--out", tmp_path)
    searched = json.loads((tmp_path / "extrapolate.jsonl").read_text().splitlines()[0])
    browser.open(tmp_path / "extrapolate.html")
    assert browser.run("return document.querySelector('.plot').data[1].y") == pytest.approx([searched["avg"]], abs=1e-5)
    assert browser.texts(".sentence")[0].startswith("Extrapolation is") and browser.messages() == []
