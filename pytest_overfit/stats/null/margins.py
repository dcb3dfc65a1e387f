"""Each trial's marginal null distribution. docs/method.md explains the steps.

A trial's *score* is its self-normalised sum, sum(x) / sqrt(sum(x^2)).

`compute_band_z` and `compute_ar1_z` convert the magnitude of such a sum of n dependent normal
returns to a normal deviate. Both condition on statistics that eliminate the dependence parameter,
including the energy of the mean: `t_squared`, a squared t-statistic.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtr, ndtri, ndtri_exp

from pytest_overfit.stats.arrays import MAX_PROBABILITY, FloatArray, IntArray
from pytest_overfit.stats.profile import FLAT_RTOL, Profile
from pytest_overfit.stats.spectrum import MIN_VARIANCE_RATIO

# Kurtosis thins the tail of a self-normalised sum, but less so if it comes from losses alone.
ONE_SIDED_DISCOUNT = 0.3
# The skewness is ignored once its variance reaches this fraction of its square.
MAX_SKEW_NOISE = 2 / 3
# The narrow band's tail is added where it exceeds the chosen band's by this factor. It is too
# noisy in the extreme tail, so it has full weight only from this probability up.
NARROW_EXCESS, NARROW_TAIL = 1.4, 0.08
# No band of a short record is flat, so an AR(1) model is phased in between these trade counts.
SHORT_TRADES, LONG_TRADES = 40, 120
MIN_AR1_TRADES = 12
MAX_Z = 37.0
MIN_SKEW_ARGUMENT = 1e-4


def compute_band_z(
    total: FloatArray,
    t_squared: FloatArray,
    n: FloatArray,
    ratio: FloatArray,
    dimension: FloatArray,
) -> FloatArray:
    """Return the deviate of `total` for a spectrum that is flat over a band, including the mean.

    Given the band's energy, the sum is Beta distributed. For an observed sum this is the t-test.
    """
    dof = dimension - 1
    fraction = total**2 * (1 + t_squared / n) / (dof * ratio + t_squared)
    return convert_t_to_z(np.sqrt(dof * fraction / np.maximum(1 - fraction, 1e-16)), dof)


def convert_t_to_z(t: FloatArray, dof: FloatArray | float) -> FloatArray:
    """Return the normal deviate sqrt(v ln(1 + t^2/v)) (8v + 1) / (8v + 3), v = `dof` (Wallace)."""
    magnitude = np.sqrt(dof * np.log1p(t * t / dof))
    return np.asarray(np.copysign(magnitude, t) * (8 * dof + 1) / (8 * dof + 3))


def compute_ar1_z(
    total: FloatArray, t_squared: FloatArray, n: FloatArray, rho: FloatArray, inflation: FloatArray
) -> FloatArray:
    """Return the AR(1) likelihood-ratio deviate, given the uncentred lag-1 autocorrelation.

    `rho` is the centred autocorrelation. The terms in `n` correct its small-sample bias.
    """
    n = np.maximum(n, 3)
    level = t_squared / n
    uncentred = np.minimum((rho * (n + 1) / (n - 1) + level) / (1 + level), MAX_PROBABILITY)
    ratio = np.maximum((1 + uncentred) / (1 - uncentred), MIN_VARIANCE_RATIO) * inflation
    fraction = total**2 / np.maximum(n - total**2, 1e-14) / ratio
    return np.asarray(np.sqrt(-(n - 2.5) * np.log1p(-np.minimum(fraction, MAX_PROBABILITY))))


class Margins(NamedTuple):
    t: FloatArray
    """The t-statistic of the trades against the null, ignoring serial correlation."""
    trades: IntArray
    long_run_ratio: FloatArray
    dimension: FloatArray
    narrow_ratio: FloatArray
    narrow_dimension: FloatArray
    ar1_weight: FloatArray
    inflation: FloatArray
    """The factor on the t-statistic's variance that comes from a benchmark ratio."""
    skew: FloatArray
    """Skewness over the root of the number of trades."""
    excess_kurtosis: FloatArray
    """Excess kurtosis over the number of trades."""
    autocorrelation: FloatArray

    @classmethod
    def from_profile(
        cls, profile: Profile, risk_free: FloatArray, benchmark_sharpe: FloatArray
    ) -> Self:
        """Compute t = (mean - risk_free - benchmark_sharpe sd) / standard error, and tail shapes.

        `risk_free` and `benchmark_sharpe` are per period.
        """
        trades = np.maximum(profile.trades, 1)
        excess_mean = profile.mean - risk_free - benchmark_sharpe * profile.sd
        error = compute_standard_error(profile)
        t = np.divide(excess_mean, error, out=np.zeros(len(error)), where=profile.sd > 0)

        # Remove the right skew that a positive mean induces among near-zero returns.
        skew, fourth = profile.cubes, profile.fourth_powers
        skew = np.minimum(skew, np.maximum(skew - np.maximum(t, 0) * (fourth - 3 / trades), 0))
        reliability = _weight_skew(skew, fourth, profile.sixth_powers)
        skew = skew * reliability
        discount = 1 - ONE_SIDED_DISCOUNT * reliability**8 * (skew < 0)
        excess = np.maximum(discount * (fourth - 3 / trades), skew**2)

        # Against a benchmark ratio the sd is estimated too (Mertens).
        shift = benchmark_sharpe * np.sqrt(profile.observations)
        mertens = 1 - skew * shift + np.maximum(fourth - 1 / trades, 0) * shift**2 / 4
        inflation = np.maximum(mertens, 0.25)
        equal_trades = fourth == 0

        def adjust_band(ratio: FloatArray, dimension: FloatArray) -> tuple[FloatArray, FloatArray]:
            dimension = np.where(equal_trades, np.maximum(trades, 2), dimension)
            return np.where(equal_trades, 1, ratio * inflation), dimension

        wide = adjust_band(profile.long_run_ratio, profile.dimension)
        narrow = adjust_band(profile.narrow_ratio, profile.narrow_dimension)
        ar1_weight = np.clip((LONG_TRADES - trades) / (LONG_TRADES - SHORT_TRADES), 0, 1) ** 2
        ar1_weight[equal_trades | (trades < MIN_AR1_TRADES)] = 0
        rho = profile.autocorrelation
        return cls(t, trades, *wide, *narrow, ar1_weight, inflation, skew, excess, rho)

    def select_trials(self, index: IntArray | list[int]) -> Margins:
        return Margins._make(field[index] for field in self)

    def drop_narrow_band(self) -> Margins:
        """Use only the wide band: in the extreme tail, the narrow one has too few frequencies."""
        return self._replace(narrow_ratio=self.long_run_ratio, narrow_dimension=self.dimension)

    def count_independent_trades(self) -> FloatArray:
        """Return the sample size of a correlation between serially correlated trials (Bartlett)."""
        return np.asarray(
            self.trades * (1 - self.autocorrelation**2) / (1 + self.autocorrelation**2)
        )

    @property
    def score(self) -> FloatArray:
        """sum(x) / sqrt(sum(x^2)) = t / sqrt(1 + t^2 / n) (Efron 1969)."""
        return np.asarray(self.t / np.sqrt(1 + self.t**2 / self.trades))

    def score_to_t(self, score: FloatArray | float) -> FloatArray:
        """Return the t-statistic at which each trial would have `score`."""
        return np.asarray(score / np.sqrt(np.maximum(1 - score**2 / self.trades, 1e-14)))

    def compute_tails(
        self,
        score: FloatArray | float,
        narrow_weight: FloatArray | float = 0,
        *,
        as_observed: bool = False,
    ) -> FloatArray:
        """Return P(null score >= `score`) for each trial.

        With `as_observed`, each trial is tested as if `score` were its observed score.
        """

        def compute_tail(model: Callable[..., FloatArray], *statistics: FloatArray) -> FloatArray:
            return np.asarray(ndtr(-self._sum_to_z(score, as_observed, model, *statistics)))

        wide = compute_tail(compute_band_z, self.long_run_ratio, self.dimension)
        narrow = compute_tail(compute_band_z, self.narrow_ratio, self.narrow_dimension)
        wide += np.minimum(narrow / NARROW_TAIL, 1) * np.maximum(narrow - NARROW_EXCESS * wide, 0)
        tails = wide + narrow_weight * (narrow - wide)
        if self.ar1_weight.any():
            ar1 = compute_tail(compute_ar1_z, self.autocorrelation, self.inflation)
            tails = (1 - self.ar1_weight) * tails + self.ar1_weight * ar1
        return np.asarray(tails)

    def score_to_z(self, score: FloatArray | float) -> FloatArray:
        """Return each trial's normal deviate, as if it had `score`."""
        return convert_tail_to_z(self.compute_tails(score, as_observed=True))

    def compute_z(self) -> FloatArray:
        """Return each trial's observed score as a normal deviate."""
        return self.score_to_z(self.score)

    def tabulate_z(self) -> tuple[FloatArray, FloatArray]:
        """Return increasing deviates and their scores, which invert `score_to_z` for one trial."""
        scores = np.geomspace(0.01, 0.999 * np.sqrt(self.trades[0]), 200)
        return np.maximum.accumulate(self.score_to_z(scores)), scores

    def _sum_to_z(
        self,
        total: FloatArray | float,
        as_observed: bool,
        model: Callable[..., FloatArray],
        *statistics: FloatArray,
    ) -> FloatArray:
        """Return the normal deviate of `total` under `model`, corrected for skew and kurtosis.

        The correction is the Cramer series of Jing, Shao and Wang (2003).
        """
        # Skew and kurtosis scale the tail by `shape`. A factor that lengthens it is applied before
        # the model's bound and one that shortens it after, which is conservative for both.
        kurtosis_term = (self.excess_kurtosis - self.skew**2) * total**2 / 6
        shape = _compute_skew_factor(-self.skew * total) + kurtosis_term
        adjusted = total * np.sqrt(np.minimum(shape, 1))

        # Cap the energy of a large mean at that of the score under test.
        t_squared = self.score_to_t(adjusted) ** 2
        if not as_observed:
            t_squared = np.minimum(t_squared, self.t**2)
        z = np.sign(total) * model(adjusted, t_squared, self.trades, *statistics)
        z = z * np.sqrt(np.maximum(shape, 1) / (1 + self.excess_kurtosis / 2)) + self.skew / 6

        # The tail is at least 2^-n, the probability that all n trades are positive.
        z = np.minimum(z, -ndtri_exp(-np.log(2) * self.trades))
        unreachable = (total > 0) & (total**2 > self.trades * (1 + 1e-9))
        return np.asarray(np.clip(np.where(unreachable, MAX_Z, z), -MAX_Z, MAX_Z))


def convert_tail_to_z(tails: FloatArray) -> FloatArray:
    """Return -Phi^-1(`tails`), clipped to MAX_Z."""
    return np.asarray(np.clip(-ndtri(tails), -MAX_Z, MAX_Z))


def _weight_skew(moment_3: FloatArray, moment_4: FloatArray, moment_6: FloatArray) -> FloatArray:
    """Return max(0, 1 - (noise / MAX_SKEW_NOISE)^1.75), for noise = Var(skewness) / skewness^2.

    One outlier, as from Student tails, is no evidence of skew. Several on one side, as from rare
    crashes, are. The exponent was chosen by simulating those two cases.
    """
    noise = np.maximum(moment_6 - moment_4**2, 0) / np.maximum(moment_3**2, 1e-30)
    return np.asarray(1 - np.minimum(noise / MAX_SKEW_NOISE, 1) ** 1.75)


def _compute_skew_factor(x: FloatArray) -> FloatArray:
    """Return z^2 / sum^2 for constant gains minus Poisson losses, from their likelihood ratio.

    `x` is -sum * skew. The series 1 - 2x/3 + x^2/6 is that of Jing, Shao and Wang.
    """
    x = np.where(np.abs(x) < MIN_SKEW_ARGUMENT, MIN_SKEW_ARGUMENT, x)
    losses = (np.sqrt(x * x + 4) - x) ** 2 / 4  # As a fraction of the expected count.
    return np.asarray(2 * (1 - losses + losses * np.log(losses)) / (x * x))


def compute_standard_error(profile: Profile) -> FloatArray:
    """Return the mean return per period that adds 1 to each trial's t-statistic."""
    norm = np.maximum(profile.trade_norm, FLAT_RTOL * profile.sd)
    return np.asarray(norm / np.maximum(profile.observations, 1))
