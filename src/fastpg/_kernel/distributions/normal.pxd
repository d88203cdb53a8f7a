"""Gaussian helpers that compute σ from ln σ, and map a sample to an action."""
from ..math.elementary cimport compute_exp_fraction
from ..simd.f64x4 cimport abs4, f64x4, less_equal, max4, min4, multiply_add, splat


cdef enum:
    MAX_ABS_LOG_STD = 300  # beyond this, σ is treated as collapsed or overflowed, because 1/σ² must stay finite


ctypedef struct GaussianScale:
    f64x4 std
    f64x4 inverse_std
    f64x4 is_valid


cdef inline GaussianScale compute_gaussian_scale(f64x4 log_std) noexcept nogil:
    cdef f64x4 numerator, power
    cdef f64x4 denominator = compute_exp_fraction(log_std, &numerator, &power)
    denominator = denominator * power
    return GaussianScale(
        numerator / denominator, denominator / numerator, less_equal(abs4(log_std), splat(MAX_ABS_LOG_STD))
    )


cdef inline f64x4 map_to_action(f64x4 sample, f64x4 center, f64x4 scale, f64x4 low, f64x4 high) noexcept nogil:
    """Return center + scale·sample, clipped to [`low`, `high`]."""
    return min4(high, max4(multiply_add(sample, scale, center), low))


cdef inline f64x4 round_action(f64x4 action, f64x4 rounding_offset) noexcept nogil:
    return (action + rounding_offset) - rounding_offset
