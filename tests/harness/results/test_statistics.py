"""The statistical functions, against enumeration and reference values."""

import itertools
import random
from fractions import Fraction

from pytest import approx

from proctor.results import statistics
from proctor.results.statistics import PassCounts


def test_pass_at_k_and_pass_all_k_match_subset_enumeration():
    for trial_count in range(1, 7):
        for passes, k in itertools.product(range(trial_count + 1), range(1, trial_count + 1)):
            subsets = list(itertools.combinations([True] * passes + [False] * (trial_count - passes), k))
            assert statistics.compute_pass_at_k(k, trial_count, passes) == approx(
                sum(map(any, subsets)) / len(subsets)
            )
            assert statistics.compute_pass_all_k(k, trial_count, passes) == approx(
                sum(map(all, subsets)) / len(subsets)
            )


def test_confidence_intervals_match_reference_values(build_run):
    assert statistics.compute_wilson_interval(20, 20) == (approx(0.8389, abs=1e-4), 1)
    assert statistics.compute_wilson_interval(0, 20) == (0, approx(0.1611, abs=1e-4))
    assert [statistics._compute_t_critical(degrees) for degrees in (1, 6, 10, 49)] == approx(
        [12.706, 2.447, 2.228, 2.010], abs=1e-3
    )
    # The mean is 0.5, its standard error 0.25 / 3, and t for 9 degrees of freedom 2.262.
    assert statistics.compute_mean_interval([0.25, 0.75] * 5) == approx((0.3115, 0.6885), abs=1e-4)
    assert statistics.compute_mean_interval([0.5] * 10) == statistics.compute_wilson_interval(5, 10)
    single_trial_rates, repeated_trial_rates = (
        build_run({"a": "P" * trial_count, "b": "F" * trial_count, "c": "P" * trial_count})
        .summary.agents[0]
        .rates
        for trial_count in (1, 50)
    )
    assert (
        single_trial_rates.interval
        == repeated_trial_rates.interval
        == repeated_trial_rates.pass_at_1_interval
    )


def test_sign_flip_p_value_matches_exhaustive_enumeration():
    rng = random.Random(7)
    for _ in range(60):
        trials = rng.choice([1, 3, 4])
        differences = [Fraction(rng.randint(-trials, trials), trials) for _ in range(rng.randint(0, 7))]
        sums = [
            abs(sum(values)) for values in itertools.product(*[(change, -change) for change in differences])
        ]
        assert statistics.compute_sign_flip_p_value(differences) == approx(
            sum(total >= abs(sum(differences)) for total in sums) / len(sums)
        )


def test_large_sample_p_values_and_holm_correction_match_reference_values(monkeypatch):
    assert statistics.compute_sign_flip_p_value([Fraction(1)] * 5100 + [Fraction(-1)] * 4900) == approx(
        0.04659, abs=1e-4
    )
    differences = [Fraction(numerator, 4) for numerator in (1, 2, 3, -1, -2, -2)] * 40
    exact_p_value = statistics.compute_sign_flip_p_value(differences)
    monkeypatch.setattr(statistics, "_MAX_EXACT_STEPS", 0)
    assert statistics.compute_sign_flip_p_value(differences) == approx(exact_p_value, abs=0.015)
    assert statistics.apply_holm_correction([0.04, 0.01, 0.03]) == approx([0.06, 0.03, 0.06])


def test_stratified_test_equals_fisher_and_mcnemar_in_their_special_cases():
    one_task = [(PassCounts(9, 10), PassCounts(3, 10))]
    assert statistics.compute_stratified_p_value(one_task) == approx(1826 / 184756)
    worse, better = (PassCounts(1, 1), PassCounts(0, 1)), (PassCounts(0, 1), PassCounts(1, 1))
    for worse_count, better_count in (6, 0), (10, 2), (330, 270):
        differences = [Fraction(-1)] * worse_count + [Fraction(1)] * better_count
        p_value = statistics.compute_stratified_p_value([worse] * worse_count + [better] * better_count)
        assert 2 * p_value == approx(statistics.compute_sign_flip_p_value(differences), rel=0.01)
