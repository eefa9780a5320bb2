"""Statistical functions. An interval's sampling unit is the task, because its trials are correlated."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

Interval = tuple[float, float]

_Z_CRITICAL = statistics.NormalDist().inv_cdf(0.975)
_TABULATED_T_CRITICAL = (12.7062, 4.3027, 3.1824, 2.7764, 2.5706)
"""For 1 to 5 degrees of freedom."""
_MAX_EXACT_STEPS = 2_000_000
_MAX_EXACT_SUPPORT_SIZE = 400


class PassCounts(NamedTuple):
    passes: int
    graded: int


def compute_pass_at_k(k: int, trial_count: int, pass_count: int) -> float:
    """Return the probability that at least one of `k` trials passes (Chen et al. 2021)."""
    return 1 - math.comb(trial_count - pass_count, k) / math.comb(trial_count, k)


def compute_pass_all_k(k: int, trial_count: int, pass_count: int) -> float:
    """Return the probability that all of `k` trials pass (Yao et al. 2024)."""
    return math.comb(pass_count, k) / math.comb(trial_count, k)


def compute_wilson_interval(pass_count: float, total: int) -> Interval:
    """Return the 95% Wilson score interval of the proportion `pass_count / total`."""
    z_squared = _Z_CRITICAL**2
    center = pass_count + z_squared / 2
    margin = _Z_CRITICAL * math.sqrt(pass_count * (total - pass_count) / total + z_squared / 4)
    lower = (center - margin) / (total + z_squared) if pass_count else 0.0
    upper = (center + margin) / (total + z_squared) if pass_count < total else 1.0
    return lower, upper


def compute_t_interval(values: Sequence[float], minimum: float) -> Interval | None:
    """Return the 95% t interval of the mean, clipped to [`minimum`, 1], or None if `values` are equal."""
    if len(set(values)) < 2:
        return None
    mean = statistics.fmean(values)
    degrees_of_freedom = len(values) - 1
    variance = math.fsum((value - mean) ** 2 for value in values) / degrees_of_freedom
    margin = _compute_t_critical(degrees_of_freedom) * math.sqrt(variance / len(values))
    return max(minimum, mean - margin), min(1.0, mean + margin)


def compute_mean_interval(pass_fractions: Sequence[float]) -> Interval:
    """Return the 95% interval of the mean of `pass_fractions`, which has one value for each task."""
    is_binary = set(pass_fractions) <= {0, 1}
    t_interval = None if is_binary else compute_t_interval(pass_fractions, 0)
    return t_interval or compute_wilson_interval(math.fsum(pass_fractions), len(pass_fractions))


def _compute_t_critical(degrees_of_freedom: int) -> float:
    """Return the 97.5% quantile of Student's t, by Fisher's expansion where it is accurate to 3 decimals."""
    if degrees_of_freedom <= len(_TABULATED_T_CRITICAL):
        return _TABULATED_T_CRITICAL[degrees_of_freedom - 1]
    z = _Z_CRITICAL
    coefficients = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return math.fsum(
        coefficient / degrees_of_freedom**power for power, coefficient in enumerate(coefficients)
    )


def compute_sign_flip_p_value(differences: Sequence[Fraction]) -> float:
    """Return the two-sided p-value of a sign-flip permutation test on the paired `differences`.

    With one trial for each task, this is McNemar's exact test.
    """
    common_denominator = math.lcm(*(difference.denominator for difference in differences))
    scaled_differences = [int(difference * common_denominator) for difference in differences if difference]
    magnitudes = [abs(difference) for difference in scaled_differences]
    observed_sum = abs(sum(scaled_differences))
    # The smaller of the sum of the positive differences and the sum of the negative ones, in magnitude.
    minority_sum = (sum(magnitudes) - observed_sum) // 2
    if len(set(magnitudes)) == 1:
        tail_probability = _compute_binomial_cdf(minority_sum // magnitudes[0], len(magnitudes))
    elif len(magnitudes) * minority_sum <= _MAX_EXACT_STEPS:
        tail_probability = _compute_subset_sum_cdf(minority_sum, magnitudes)
    else:
        tail_probability = statistics.NormalDist(0, math.hypot(*magnitudes)).cdf(-observed_sum)
    return min(1.0, 2 * tail_probability)


def _compute_binomial_cdf(max_successes: int, sample_size: int) -> float:
    """Return the probability of at most `max_successes` in `sample_size` fair Bernoulli trials."""
    log_combinations = (_compute_log_combinations(sample_size, count) for count in range(max_successes + 1))
    return sum(math.exp(log_count - sample_size * math.log(2)) for log_count in log_combinations)


def _compute_subset_sum_cdf(max_sum: int, values: Sequence[int]) -> float:
    """Return the probability that a uniformly random subset of `values` sums to at most `max_sum`."""
    probability_by_sum = {0: 1.0}
    for value in values:
        with_value = {
            total + value: probability
            for total, probability in probability_by_sum.items()
            if total + value <= max_sum
        }
        probability_by_sum = {
            total: (probability_by_sum.get(total, 0) + with_value.get(total, 0)) / 2
            for total in probability_by_sum | with_value
        }
    return sum(probability_by_sum.values())


def compute_stratified_p_value(counts: Sequence[tuple[PassCounts, PassCounts]]) -> float:
    """Return the one-sided p-value for fewer passes in the second run, from each task's `counts` in both.

    Trials are permuted between the runs within each task. With one task, this is Fisher's exact test.
    """
    # Each distribution is hypergeometric: the population size, its passes, and the second run's trials.
    distributions = []
    observed_passes = 0
    for before, after in counts:
        trial_count, pass_count = before.graded + after.graded, before.passes + after.passes
        if 0 < pass_count < trial_count:
            distributions.append((trial_count, pass_count, after.graded))
            observed_passes += after.passes
    support_size = sum(
        min(passes, total - passes, draws, total - draws) for total, passes, draws in distributions
    )
    if support_size > _MAX_EXACT_SUPPORT_SIZE:
        mean = math.fsum(draws * passes / total for total, passes, draws in distributions)
        variance = math.fsum(
            draws * (total - draws) * passes * (total - passes) / (total**2 * (total - 1))
            for total, passes, draws in distributions
        )
        return statistics.NormalDist(mean, math.sqrt(variance)).cdf(observed_passes + 0.5)
    probability_by_sum = {0: 1.0}
    for distribution in distributions:
        convolution: dict[int, float] = defaultdict(float)
        for value, probability in _compute_hypergeometric_pmf(*distribution).items():
            for partial_sum, partial_probability in probability_by_sum.items():
                convolution[partial_sum + value] += partial_probability * probability
        probability_by_sum = convolution
    return math.fsum(
        probability for total, probability in probability_by_sum.items() if total <= observed_passes
    )


def _compute_hypergeometric_pmf(total: int, successes: int, draws: int) -> dict[int, float]:
    return {
        value: math.exp(
            _compute_log_combinations(successes, value)
            + _compute_log_combinations(total - successes, draws - value)
            - _compute_log_combinations(total, draws)
        )
        for value in range(max(0, draws + successes - total), min(successes, draws) + 1)
    }


def _compute_log_combinations(total: int, selected: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(selected + 1) - math.lgamma(total - selected + 1)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted by the Holm-Bonferroni method, which controls the family-wise error rate."""
    adjusted_p_values = [0.0] * len(p_values)
    running_max = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_max = min(1.0, max(running_max, (len(p_values) - rank) * p_values[index]))
        adjusted_p_values[index] = running_max
    return adjusted_p_values


def compute_percentile(values: Sequence[float], percent: int) -> float | None:
    """Return the nearest-rank percentile, which is always one of `values`, or None if there are none."""
    if not values:
        return None
    rank = math.ceil(len(values) * percent / 100)
    return sorted(values)[rank - 1]
