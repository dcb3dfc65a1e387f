import re
from xml.etree import ElementTree

import numpy as np
import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from pytest_overfit import Check, Rule
from pytest_overfit.gate.verdict import Finding
from pytest_overfit.policy.registry import collect_keys
from pytest_overfit.policy.schema import SourceLocation
from pytest_overfit.report.formatting import format_check_value
from pytest_overfit.report.terminal import format_annotation

HOSTILE = "<script>document.title='ran'</script> a|b **c** [d](http://e) $x^$ _f_ @g"
SOURCE = f"""
@claim(family={HOSTILE!r})
@pytest.mark.parametrize("i", range(12))
def test_{"long_" * 25}(strategy_trials, i):
    params = {{{HOSTILE!r}: "$" + "<b>" * (i % 3), "row": i // 3}}
    name = {HOSTILE!r} + "\\x1b[2J\\n::error::x"
    strategy_trials.record(add_dates(make_trial(i)), name=name, params=params)
"""


@pytest.fixture
def outputs(repo):
    repo.write_tests(SOURCE)
    repo.result = repo.run(
        "--overfit-report",
        "--overfit-html=r.html",
        "--overfit-markdown=r.md",
        "--junitxml=r.xml",
        "--color=no",
    )
    assert repo.result.claim["status"] == "blocked"
    return repo


def test_user_text_is_escaped(outputs):
    lines = outputs.result.outlines
    assert not any("\x1b" in line or line.lstrip().startswith("::") for line in lines)
    ElementTree.parse(outputs.path / "r.xml")
    markdown = MarkdownIt().enable("table").render((outputs.path / "r.md").read_text())
    for html in (markdown, (outputs.path / "r.html").read_text()):
        page = BeautifulSoup(html, "html.parser")
        assert HOSTILE in page.get_text().replace("\u200b", "")
        assert not page.select("script, b, em, a[href^=http]")
        assert len(page.select_one("tr:has(td)").select("td")) == 8


def test_the_terminal_report_fits_100_columns_and_takes_colour(outputs):
    report = re.search(r"= overfit report =+\n(.*?)\n=", outputs.result.stdout.str(), re.DOTALL)[1]
    assert max(map(len, report.splitlines())) <= 100
    assert "\x1b[31mBLOCKED" in outputs.run("--overfit-report", "--color=yes").stdout.str()


@pytest.mark.parametrize("width", [1200, 380])
def test_the_page_renders_in_a_browser(outputs, open_page, width):
    page = open_page(outputs.path / "r.html", width)
    assert (page.title(), page.locator("img").count()) == ("Overfit report: 1 claim (1 blocked)", 7)


@pytest.mark.slow
def test_the_page_stays_small_at_ten_thousand_trials(repo):
    repo.write_tests("""
        @claim
        def test_many(strategy_trials):
            table = np.random.default_rng(0).standard_normal((160, 10_000))
            grid = [{"a": i // 100, "b": i % 100} for i in range(10_000)]
            strategy_trials.record_many(table, params=grid)
        """)
    assert repo.pytester.runpytest("--overfit-html=r.html").ret == 1
    assert 1e5 < (repo.path / "r.html").stat().st_size < 2e6


def test_a_rounded_figure_never_contradicts_its_verdict():
    rng = np.random.default_rng(0)
    for name, threshold in [
        ("max_fwer", 0.05),
        ("max_fwer", 1e-5),
        ("max_fwer", 1e-8),
        ("min_dsr", 0.95),
        ("min_dsr", 0.999),
        ("max_k_eff", 7.25),
        ("min_sharpe", 1),
    ]:
        for value in threshold * (1 + rng.choice([-1, 1], 200) * 10 ** rng.uniform(-14, -3, 200)):
            expected_text = float(
                format_check_value(
                    Check(name, False, float(value), threshold, declaration=collect_keys()[name])
                )
            )
            assert (expected_text > threshold) == (value > threshold)
            assert expected_text != threshold or value < threshold


def test_an_annotation_is_one_line_whatever_it_holds():
    rule = Rule("X1", "x", list, "Fix it.")
    finding = Finding(rule, "error", "100%\n::warning::", SourceLocation("a,b:c.py", 3))
    assert (
        format_annotation(finding)
        == r"::error file=a%2Cb%3Ac.py,line=3,title=X1 x::X1 x: 100%25\n::warning::. Fix it."
    )
