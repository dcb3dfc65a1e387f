"""The five questions and the record, in every format."""

import numpy as np
import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from pytest_overfit import evaluate

QUESTIONS = [
    "Is it luck?",
    "Did it see the future?",
    "Is it only the market?",
    "Does it survive costs?",
    "Does it still work?",
]
WATCHED = """
@claim
def test_it(strategy_trials):
    later = make_noise(2, float(os.environ["T"]), 800)[: int(os.environ["LATER"])]
    returns = add_dates(np.r_[make_noise(1, 6, 2000), later])
    strategy_trials.record(returns, turnover=0 * returns + 0.2)
"""
REPLAYED = """
prices = add_dates(100 * np.exp(make_noise(1, 0, 1000).cumsum()))

@claim
def test_it(strategy_trials):
    strategy_trials.replay(lambda p: np.sign(p.diff(5)).shift({}) * p.pct_change(), prices)
"""


def render_all_formats(repo):
    """The result, and the text of the terminal, the Markdown and the HTML."""
    result = repo.run("--overfit-report", "--overfit-html=r.html", "--overfit-markdown=r.md")
    markdown = MarkdownIt().enable("table").render((repo.path / "r.md").read_text())
    pages = (markdown, (repo.path / "r.html").read_text())
    texts = [" ".join(BeautifulSoup(page, "html.parser").get_text(" ").split()) for page in pages]
    return result, [result.text, *texts]


def get_outcomes(result):
    return {answer["name"]: answer["outcome"] for answer in result.claim["questions"]}


def test_unasked_questions_name_their_option(repo):
    repo.write_tests(
        "@claim\ndef test_it(strategy_trials): strategy_trials.record(add_dates(make_noise(1, 4)))"
    )
    result, texts = render_all_formats(repo)
    assert list(get_outcomes(result).values()) == ["passed", *["not asked"] * 4]
    hints = ["replay(", "factors", "turnover=", "approve test_it.py::test_it"]
    record = ["in sample; expect", "2015-01-01 to 2016-11-30", "nothing was subtracted"]
    for text in texts:
        offsets = [text.index(part) for part in (*QUESTIONS, *record, "Max drawdown", "by period")]
        assert offsets == sorted(offsets)
        assert all(hint in text for hint in hints)
    assert len(result.claim["track_record"]["parts"]) == 4


def test_a_claim_shows_its_costs_approval_watch_and_withdrawal(repo, monkeypatch):
    def write_later_returns(periods, t):
        monkeypatch.setenv("LATER", str(periods))
        monkeypatch.setenv("T", str(t))

    repo.write_tests(WATCHED)
    repo.write_policy("defaults: {cost: 0.0005}")
    write_later_returns(0, 0)
    result = repo.run("--overfit-report")
    assert 0.0005 < result.claim["bearable_cost"] < result.claim["break_even_cost"]
    assert "breaks even at 67 bp" in result.text  # 6% / sqrt(2000), over a turnover of 0.2.
    assert repo.run_cli("approve", "test_it.py::test_it", "--by", "the committee").ret == 0
    assert get_outcomes(repo.run())["watch"] == "unclear"
    write_later_returns(800, 3.5)
    assert get_outcomes(repo.run())["watch"] == "passed"

    write_later_returns(800, -3)
    result, texts = render_all_formats(repo)
    assert (get_outcomes(result)["watch"], get_outcomes(result)["costs"]) == ("failed", "passed")
    date = result.claim["watch"]["contradicted_on"]
    for text in texts:
        for part in (
            f"raised an alarm on {date}",
            "by the committee",
            "Earlier verdicts passed on",
        ):
            assert part in text
    assert "inside the cone" in texts[2]

    assert repo.run_cli("withdraw", "test_it.py::test_it", "--reason", "it died").ret == 0
    assert all(": it died" in text for text in render_all_formats(repo)[1])
    repo.write_tests("def test_other(): pass")
    result, texts = render_all_formats(repo)
    assert all("has 1 withdrawn claim; see" in text and "it died" not in text for text in texts)
    assert result.report["decisions"][0]["reason"] == "it died"


@pytest.mark.parametrize(("shift", "outcome"), [(1, "passed"), (0, "failed")])
def test_a_replay_answers_for_look_ahead_and_a_leak_gets_no_forecast(repo, shift, outcome):
    repo.write_tests(REPLAYED.format(shift))
    result = repo.run("--overfit-report")
    assert get_outcomes(result)["look_ahead"] == outcome
    assert ("in sample; expect" in result.text) == (outcome == "passed")


def test_the_page_draws_the_placebos(repo):
    repo.write_tests(REPLAYED.format(1))
    result, texts = render_all_formats(repo)
    assert f"on {len(result.claim['replay']['placebo_sharpes'])} placebo markets with" in texts[2]


def test_factors_answer_for_the_market_and_give_their_loadings(repo):
    repo.write_tests("""
        market = add_dates(make_noise(2, 5))
        market.rename("MKT").to_csv("factors.csv", index_label="date")

        @claim
        def test_it(strategy_trials):
            strategy_trials.record(1.3 * market + make_noise(1) / 100)
        """)
    repo.write_policy("defaults: {factors: factors.csv}")
    result = repo.run("--overfit-report")
    assert get_outcomes(result)["market"] == "failed"
    assert "Factor loadings MKT 1.30" in result.text


def test_blocked_blend_reports_its_ingredients_and_remedy(repo):
    repo.write_tests("""
        @claim
        def test_it(strategy_trials):
            table = pd.DataFrame({f"s{i}": make_noise(i, (i - 20) / 11) for i in range(40)})
            strategy_trials.record_many(table.assign(top=table.iloc[:, -3:].mean(axis=1)))
        """)
    text = repo.run().text
    named = text.partition("100% of this trial is ")[2].partition(";")[0]
    assert sorted(named.split(", ")) == ["s37", "s38", "s39"]
    assert "Claim it on a holdout" in text


def test_power_and_textbook_figures_need_verbose_or_html(repo):
    repo.write_sweep()
    _, (terminal, markdown, html) = render_all_formats(repo)
    brief = [terminal, markdown, repo.run_cli("check").text]
    full = [html, repo.run("--overfit-report", "-v").text, repo.run_cli("check", "-v").text]
    for text in brief + full:
        for phrase in ("by true sharpe ratio", "textbook figures"):
            assert (phrase in text.lower()) == (text in full)
        assert "Trial budget" not in text  # The claim is blocked.


def draw_standardised(seed, t, length=2520):
    noise = np.random.default_rng(seed).standard_normal(length)
    return 0.01 * ((noise - noise.mean()) / noise.std() + t / length**0.5)


@pytest.mark.parametrize(
    ("beta", "alpha_t", "market_t", "expected"),
    [
        (0.07, 1, 2, "No."),
        (1, 4, 2, "No."),
        (0.4, 1.2, 2, "In part."),
        (1, 0.5, 2, "Mostly."),
        (1, -1, 3, "Yes."),
        (1, -1, -1, "No profit."),
    ],
)
def test_market_answer_follows_the_share_that_factors_explain(beta, alpha_t, market_t, expected):
    market = draw_standardised(0, market_t)
    text = str(evaluate(beta * market + draw_standardised(1, alpha_t), factors=market))
    assert f"Is it only the market?  {expected} " in text


@pytest.mark.parametrize(
    ("gross_t", "cost_t", "expected"),
    [(5, 1, "Yes."), (1.2, 0.2, "Still profitable."), (3, 2, "No. It would pass"), (1, 2, "No. S")],
)
def test_cost_answer_says_what_costs_change(gross_t, cost_t, expected):
    cost = 0.01 * cost_t / 2520**0.5
    text = " ".join(str(evaluate(draw_standardised(1, gross_t), turnover=1, cost=cost)).split())
    assert f"Does it survive costs? {expected}" in text
    assert f"and {gross_t / 10**0.5:.2f} before." in text


def test_corrected_sharpe_of_overlapping_returns_is_that_of_the_daily_ones():
    ratios = []
    for seed in range(20):
        daily = draw_standardised(seed, 2)
        result = evaluate(np.convolve(daily, np.ones(21) / 21, "valid"))
        ratios.append(result.corrected_sharpe / evaluate(daily).sharpe)
        assert (result.sharpe > 2, evaluate(daily).corrected_sharpe) == (True, None)
    assert np.mean(ratios) == pytest.approx(1, abs=0.12)


def test_every_format_shows_corrected_and_uncorrected_sharpe(repo):
    repo.write_tests(
        "@claim\ndef test_it(strategy_trials):\n"
        "    strategy_trials.record(np.convolve(make_noise(1, 2, 2520), np.ones(21), 'valid') / 21)"
    )
    result, texts = render_all_formats(repo)
    pair = f"{result.claim['sharpe']:.2f} ({result.claim['corrected_sharpe']:.2f}"
    assert all(f"{pair})" in text and f"{pair} corrected for" in text for text in texts)
    assert f"{pair} corrected)" in repo.run().text
