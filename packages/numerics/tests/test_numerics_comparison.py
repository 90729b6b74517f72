import math

import pytest
import torch

from tokenspeed_kernel.numerics.comparison import compare_outputs, format_comparison
from tokenspeed_kernel.numerics.tolerance import Tolerance

EXACT = Tolerance(0.0, 0.0)


def compare(actual, expected, tolerance=EXACT, dtype=torch.float64):
    return compare_outputs(torch.tensor(actual, dtype=dtype), torch.tensor(expected, dtype=dtype), tolerance=tolerance)


def test_an_element_fails_only_if_it_exceeds_both_tolerances():
    result = compare([0.5, 109.0, 12.0], [0.0, 100.0, 10.0], Tolerance(1.0, 0.1))
    assert (result.num_mismatches, result.worst_indices, result.worst_values) == (1, [(2,)], [(12.0, 10.0)])
    assert (result.max_abs_diff, result.max_rel_diff, result.error_share) == (9.0, 0.2, 2.0)


def test_each_element_can_have_its_own_bound():
    assert compare([[1.0, 1.0]], [[0.0, 0.0]], Tolerance(torch.tensor([2.0, 0.5]), 0.0)).worst_indices == [(0, 1)]


@pytest.mark.parametrize(
    ("actual", "expected", "dtype"),
    [
        (2**24 + 1, 2**24, torch.int32),
        (2**62 + 1, 2**62, torch.int64),
        (2**63 - 1, -(2**63), torch.int64),
        (0, 255, torch.uint8),
        (True, False, torch.bool),
        (1 + 1e-9, 1, torch.float64),
        (1e308, -1e308, torch.float64),
        (1.125, 1, torch.float8_e4m3fn),
        (1 + 1j, 1 - 1j, torch.complex64),
    ],
)
def test_no_difference_is_lost_in_a_conversion(actual, expected, dtype):
    different = compare([actual], [expected], dtype=dtype)
    assert not different.passed
    assert 0 < different.max_abs_diff < math.inf
    assert compare([actual], [actual], dtype=dtype).passed


@pytest.mark.parametrize("bad", [math.nan, math.inf, -1.0, torch.tensor([0.0, math.nan])])
def test_a_tolerance_that_would_pass_anything_is_refused(bad):
    with pytest.raises(ValueError, match="atol must be finite"):
        Tolerance(bad, 0.0)


def test_equal_infinities_match_only_on_request_and_statistics_stay_finite():
    values, lenient = [-math.inf, math.inf, math.nan, 1.0], Tolerance(0.0, 0.0, match_nonfinite=True)
    strict = compare(values, values)
    assert (strict.num_mismatches, strict.max_abs_diff, strict.max_rel_diff, strict.mean_abs_diff) == (3, 0, 0, 0)
    assert compare(values, values, lenient).passed
    assert compare([math.inf, math.nan, 1.0], [-math.inf, math.inf, math.nan], lenient).num_mismatches == 3


def test_the_only_mismatch_is_listed_among_larger_differences_that_pass():
    result = compare([1005.0] * 10 + [0.1], [1000.0] * 10 + [0.0], Tolerance(0.01, 0.01))
    assert result.worst_indices == [(10,)]


def test_tuples_take_a_tolerance_for_each_output():
    actual, expected = (torch.tensor([1.5]), torch.tensor([3, 5])), (torch.tensor([1.0]), torch.tensor([3, 4]))
    result = compare_outputs(actual, expected, tolerance=(Tolerance(1.0, 0.0), EXACT))
    assert (result.total_elements, result.num_mismatches, result.worst_indices) == (3, 1, [(1, 1)])
    assert result.mean_abs_diff == pytest.approx(0.5)


def test_empty_passes_and_unlike_outputs_are_refused():
    assert compare([], []).passed
    with pytest.raises(ValueError, match="Shape mismatch"):
        compare([1.0], [[1.0]])
    with pytest.raises(TypeError, match="expects tensor outputs"):
        compare_outputs("ok", torch.ones(1), tolerance=EXACT)


def test_text_lists_five_mismatches():
    assert format_comparison(compare([1.0], [1.0]), "k").startswith("[PASS] k max_abs_diff=0 ")
    first, heading, *worst = format_comparison(compare(list(range(20)), [0] * 20)).splitlines()
    assert first.startswith("[FAIL]") and "mismatches=19/20" in first
    assert (heading.strip(), len(worst), worst[0].split()[0]) == ("Worst mismatches:", 5, "(19,):")
