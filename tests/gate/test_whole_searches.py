import pytest

SOURCE = """
shocks = np.random.default_rng(0).normal(0, 0.01, 1001)
close = add_dates(100 * np.cumprod(1 + shocks[1:] + 0.2 * shocks[:-1]))

def backtest_trend(close, lag):
    return (np.sign(close.diff(lag)).shift() * close.pct_change()).iloc[10:]

def select_lag(close):
    return {{"lag": max((1, 4, 8), key=lambda lag: backtest_trend(close, lag).mean())}}

@claim(family="{family}")
def test_it(strategy_trials):
    {body}
"""
ADAPTIVE_SEARCH = (
    "strategy_trials.record_many({n: backtest_trend(close, n) for n in range(1, 4)}, adaptive=True)"
)


@pytest.mark.parametrize("family", ["first", "second"])
def test_replayed_search_counts_earlier_adaptive_trials_once(repo, family):
    repo.write_tests(SOURCE.format(family="first", body=ADAPTIVE_SEARCH))
    assert repo.run().claim["n_trials"] == 3
    repo.write_tests(
        SOURCE.format(
            family=family, body="strategy_trials.replay(backtest_trend, close, search=select_lag)"
        )
    )
    result = repo.run()
    assert (result.ret, result.claim["n_trials"]) == (0, 2)
