"""Marginal null distributions, against simulation and Student's t."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import ndtr

from benchmarks.worlds import draw_ar1
from pytest_overfit.stats.null.margins import compute_ar1_z, compute_band_z


@pytest.mark.parametrize("dimension", [7, 13, 200])
@pytest.mark.parametrize("t", [1.0, 2.5, 4.0])
def test_band_z_of_observed_sum_matches_t_test(dimension, t):
    total = t / np.sqrt(1 + t**2 / 1000)
    z = compute_band_z(total, t**2, 1000, 1.5, dimension)
    assert ndtr(-z) == pytest.approx(stats.t.sf(t / 1.5**0.5, dimension - 1), rel=0.06)


@pytest.mark.parametrize("periods", [20, 36])
@pytest.mark.parametrize("phi", [-0.3, 0, 0.4])
def test_mean_ar1_tail_matches_simulation(periods, phi):
    returns = draw_ar1(np.random.default_rng(0), phi, periods, 30_000, rho=0)
    centred = returns - returns.mean(axis=0)
    energy = np.square(centred).sum(axis=0)
    rho = (centred[1:] * centred[:-1]).sum(axis=0) / energy
    sums = returns.sum(axis=0) / np.linalg.norm(returns, axis=0)
    t_squared = returns.sum(axis=0) ** 2 / energy
    z = compute_ar1_z(np.quantile(np.abs(sums), 0.98), t_squared, periods, rho, 1)
    assert ndtr(-z).mean() == pytest.approx(0.01, rel=0.15)
