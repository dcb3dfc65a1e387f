import numpy as np
import pytest
from scipy.stats import norm

from pytest_overfit import OverfitError, evaluate, k_eff, stats

RTOL = 0.0035


def build_equicorrelation(trials, rho):
    return rho + (1 - rho) * np.eye(trials)


def draw_factor_returns(seed, trials, periods=400):
    rng = np.random.default_rng(seed)
    factors = rng.standard_normal((periods, 4)) @ rng.standard_normal((4, trials))
    return factors + rng.standard_normal((periods, trials))


def compute_reference_k_eff(returns, draws=200_000):
    centred = np.nan_to_num(returns - np.nanmean(returns, axis=0))
    units = centred / np.linalg.norm(centred, axis=0)
    factor = np.linalg.qr(units, mode="r")
    z = np.random.default_rng(1).standard_normal((draws, len(factor))) @ factor
    return stats.inverse_expected_max_chi2(np.square(z).max(axis=1).mean())


@pytest.mark.parametrize(
    ("trials", "rho", "expected"),
    [
        (2, 0.5, 1.8441),
        (10, 0.5, 6.7302),
        (100, 0.5, 34.3815),
        (100, 0.9, 4.9303),
        (1000, 0.5, 154.155),
    ],
)
def test_matches_quadrature(trials, rho, expected):
    assert k_eff(build_equicorrelation(trials, rho)) == pytest.approx(expected, rel=3 * RTOL)


@pytest.mark.parametrize(
    ("trials", "periods", "ragged"), [(60, 400, False), (150, 40, False), (60, 120, True)]
)
def test_matches_direct_simulation(trials, periods, ragged):
    returns = draw_factor_returns(0, trials, periods)
    if ragged:
        returns[np.arange(periods)[:, None] < np.arange(trials)] = np.nan
    assessment = evaluate(returns)
    assert assessment.k_eff == pytest.approx(compute_reference_k_eff(returns), rel=4 * RTOL)
    assert assessment.k_eff_se <= RTOL * assessment.k_eff


@pytest.mark.parametrize("rho", [0.1, 0.6, 0.999])
def test_unaligned_groups_match_quadrature(rho):
    sizes, factor = {300: 40, 301: 8, 302: 1}, np.linspace(-8, 8, 1601)
    trials, limits, cdf = {}, np.linspace(0, 8, 1601)[:, None], 1
    for periods, size in sizes.items():
        noise = np.random.default_rng(periods).standard_normal((periods, size))
        exact = (
            np.linalg.qr(noise - noise.mean(axis=0))[0]
            @ np.linalg.cholesky(build_equicorrelation(size, rho)).T
        )
        trials |= {f"{periods} {i}": column for i, column in enumerate(exact.T)}
        conditional = norm(rho**0.5 * factor, (1 - rho) ** 0.5)
        inside = (conditional.cdf(limits) - conditional.cdf(-limits)) ** size
        cdf *= np.trapezoid(inside * norm.pdf(factor), factor)
    mean = np.trapezoid(2 * limits[:, 0] * (1 - cdf), limits[:, 0])
    expected = stats.inverse_expected_max_chi2(mean)
    assert evaluate(trials).k_eff == pytest.approx(expected, rel=3 * RTOL)


@pytest.mark.slow
def test_standard_error_matches_sd_across_seeds(monkeypatch):
    returns, results = draw_factor_returns(2, 80, 150), []
    for seed in range(30):
        monkeypatch.setattr("pytest_overfit.stats.null.sampling.SEED", seed)
        results.append(evaluate(returns))
    sd = np.std([a.k_eff for a in results], ddof=1)
    assert 0.6 < sd / np.mean([a.k_eff_se for a in results]) < 1.4


@pytest.mark.parametrize("seed", range(5))
def test_lies_between_one_and_k_and_grows_with_trials(seed):
    matrix = np.corrcoef(draw_factor_returns(seed, 24).T)
    values = [k_eff(matrix[:k, :k]) for k in (1, 3, 8, 23, 24)]
    assert all(1 <= value <= k for value, k in zip(values, (1, 3, 8, 23, 24), strict=True))
    assert (np.diff(np.log(values)) > -4 * RTOL).all()


def test_perfect_and_zero_correlation_are_exact():
    signs = np.array([1, -1, 1, -1, -1])
    assert k_eff(np.outer(signs, signs)) == 1
    assert k_eff(np.eye(300)) == 300
    assert k_eff(build_equicorrelation(5, 0.99)) > 1
    assert k_eff(build_equicorrelation(5, 0.3)) < 5


def test_is_invariant_to_duplicates_negation_and_order():
    returns = draw_factor_returns(3, 12)
    extended = np.hstack([-returns[:, :5], returns[:, ::-1], returns[:, :3]])
    assert k_eff(np.corrcoef(extended.T)) == pytest.approx(k_eff(np.corrcoef(returns.T)), rel=1e-6)
    assert evaluate(extended).k_eff == pytest.approx(evaluate(returns).k_eff, rel=1e-6)


def test_largest_z_grows_like_root_two_log_k_eff():
    rng, ratios = np.random.default_rng(0), []
    for trials in (30, 1000):
        z = 0.3**0.5 * rng.standard_normal((4000, 1)) + 0.7**0.5 * rng.standard_normal(
            (4000, trials)
        )
        ratios.append(
            np.abs(z).max(axis=1).mean()
            / np.sqrt(2 * np.log(k_eff(build_equicorrelation(trials, 0.3))))
        )
    assert 0.85 < ratios[0] < ratios[1] < 1


def test_short_records_reduce_k_eff():
    returns = np.random.default_rng(0).standard_normal((36, 1000))
    assert evaluate(returns).k_eff == pytest.approx(444, rel=0.04)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1, 0.5]], "square"),
        ([[0.5, 0], [0, 0.5]], "diagonal"),
        ([[1, 0.5], [0.1, 1]], "symmetric"),
        ([[1, np.nan], [np.nan, 1]], "between"),
        (build_equicorrelation(3, -0.9), "positive semi-definite"),
        ([[1, 1, 0], [1, 1, 1], [0, 1, 1]], "positive semi-definite"),
    ],
)
def test_rejects_invalid_correlation_matrix(matrix, message):
    with pytest.raises(OverfitError, match=message):
        k_eff(matrix)


def test_alternative_estimators_match_closed_forms():
    eigenvalues = np.array([5.5, *[0.5] * 9]) / 10
    assert stats.participation_ratio(build_equicorrelation(10, 0.5)) == pytest.approx(
        1 / np.square(eigenvalues).sum()
    )
    assert stats.effective_rank(build_equicorrelation(10, 0.5)) == pytest.approx(
        np.prod(eigenvalues**-eigenvalues)
    )
    assert stats.average_correlation_trials(build_equicorrelation(10, 0.5)) == pytest.approx(5.5)
    assert stats.average_correlation_trials(np.ones((10, 10))) == pytest.approx(1)


@pytest.mark.parametrize("seed", range(3))
def test_onc_recovers_planted_blocks(seed):
    rng = np.random.default_rng(seed)
    blocks = rng.permutation(np.repeat(range(5), [4, 6, 8, 10, 12]))
    returns = rng.standard_normal((500, 5))[:, blocks] + 0.8 * rng.standard_normal((500, 40))
    planted = sorted(np.flatnonzero(blocks == block).tolist() for block in range(5))
    assert stats.onc_clusters(np.corrcoef(returns.T)) == planted


def test_onc_assigns_duplicates_to_one_cluster():
    assert stats.onc_clusters(np.ones((6, 6))) == [list(range(6))]
