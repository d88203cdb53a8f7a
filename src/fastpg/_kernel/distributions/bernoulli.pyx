"""The Bernoulli distribution: the categorical distribution for two actions, vectorized across four lanes."""
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, uint8_t

from ..rollout.step_batch cimport LANES, StepBatch, get_lane_mask, make_lane_set
from ..simd.f64x4 cimport (
    concat_high, concat_low, f64x4, get_first, interleave_even, interleave_odd, less, load, load_partial, mask_and,
    movemask, multiply_add, optimization_barrier, set4, splat, store, unlikely,
)
from ..simd.width cimport Width
from ..utils.rows cimport Matrix, Rows, get_lane_row, get_matrix_row
from .discrete cimport ScoreArgs, init_discrete_vtable, score_lanes
from .distribution cimport Distribution, export_distribution
from .logit cimport Odds, compute_entropy_derivative, compute_odds, to_logistic_noise


ctypedef unsigned (*BatchOddsFunction)(const StepBatch*, Odds*) noexcept nogil


cdef inline f64x4 load_logit_pair(Matrix logits, int lane, int other_lane) noexcept nogil:
    return concat_low(
        load_partial(get_matrix_row(logits, lane), 2), load_partial(get_matrix_row(logits, other_lane), 2)
    )


cdef unsigned compute_batch_odds(const StepBatch* batch, Odds* odds) noexcept nogil:
    """Compute the `odds` of every lane, and return the bit set of lanes whose logit is not finite.

    The loop is kept short so that the CPU can overlap several iterations.
    """
    cdef Matrix logits = batch.logits
    cdef int last = batch.count - 1
    cdef int lane
    cdef unsigned failed_lanes = 0
    cdef f64x4 even_lanes, odd_lanes, differences
    for lane in range(0, last + 1, 4):
        even_lanes = load_logit_pair(logits, lane, min(lane + 2, last))
        odd_lanes = load_logit_pair(logits, min(lane + 1, last), min(lane + 3, last))
        differences = interleave_odd(even_lanes, odd_lanes) - interleave_even(even_lanes, odd_lanes)
        failed_lanes |= compute_odds(odds + (lane >> 2), differences) << lane
    return failed_lanes & make_lane_set(last + 1)


cdef inline void store_probabilities(Odds odds, Rows probabilities, int lane, int count) noexcept nogil:
    cdef f64x4 total = odds.action0 + odds.action1
    cdef f64x4 p = odds.action0 / total
    cdef f64x4 q = odds.action1 / total
    store(get_lane_row(probabilities, lane), concat_low(interleave_even(p, q), splat(0)))
    if count > 1:
        store(get_lane_row(probabilities, lane + 1), concat_low(interleave_odd(p, q), splat(0)))
    if count > 2:
        store(get_lane_row(probabilities, lane + 2), concat_high(interleave_even(p, q), splat(0)))
    if count > 3:
        store(get_lane_row(probabilities, lane + 3), concat_high(interleave_odd(p, q), splat(0)))


cdef unsigned compute_probabilities(const Distribution* distribution, StepBatch* batch) noexcept nogil:
    cdef const double* row = get_matrix_row(batch.logits, 0)
    cdef Rows probabilities = batch.probabilities
    cdef int count = batch.count
    cdef int lane
    cdef Odds odds[LANES >> 2]
    cdef const uint8_t* mask
    cdef unsigned failed_lanes
    cdef Odds single_odds
    if count == 1:
        failed_lanes = compute_odds(&single_odds, splat(row[1]) - splat(row[0])) & 1
        store_probabilities(single_odds, probabilities, 0, 1)
    else:
        failed_lanes = (<BatchOddsFunction>optimization_barrier(<void*>compute_batch_odds))(batch, odds)
        for lane in range(0, count, 4):
            store_probabilities(odds[lane >> 2], probabilities, lane, count - lane)
    if unlikely(failed_lanes or batch.masks.bases != NULL):
        for lane in range(count):
            mask = get_lane_mask(batch.masks, lane)
            if mask != NULL and not (mask[0] and mask[1]):
                store(get_lane_row(probabilities, lane), set4(mask[0] != 0, mask[1] != 0, 0, 0))
            elif failed_lanes >> lane & 1:
                store(get_lane_row(probabilities, lane), set4(0.5, 0.5, 0, 0))
    return failed_lanes


cdef inline bint try_sample_from_odds(StepBatch* batch, const double* uniforms, double* actions) noexcept nogil:
    """Sample `actions` without dividing the odds, and return whether every logit was finite."""
    cdef double logit = get_matrix_row(batch.logits, 0)[1] - get_matrix_row(batch.logits, 0)[0]
    cdef int count = batch.count
    cdef int lane
    cdef Odds odds[LANES >> 2]
    cdef f64x4 threshold, is_action1
    if count == 1:
        is_action1 = less(-to_logistic_noise(splat(uniforms[0])), splat(logit))
        actions[0] = get_first(mask_and(is_action1, splat(1)))
        batch.steps[0].action = movemask(is_action1) & 1
        return -INFINITY < logit < INFINITY
    cdef unsigned failed_lanes = (<BatchOddsFunction>optimization_barrier(<void*>compute_batch_odds))(batch, odds)
    for lane in range(0, count, 4):
        threshold = load(uniforms + lane) * (odds[lane >> 2].action0 + odds[lane >> 2].action1)
        store(actions + lane, mask_and(less(odds[lane >> 2].action0, threshold), splat(1)))
    for lane in range(count):
        batch.steps[lane].action = <int32_t>actions[lane]
    return not failed_lanes


cdef unsigned sample_actions(
    const Distribution* distribution, StepBatch* batch, const double* uniforms, double* actions
) noexcept nogil:
    cdef Rows probabilities = batch.probabilities
    cdef const double* row
    cdef int lane
    if not distribution.stores_probabilities and uniforms != NULL and batch.masks.bases == NULL:
        if try_sample_from_odds(batch, uniforms, actions):
            return 0
    cdef unsigned failed_lanes = compute_probabilities(distribution, batch)
    for lane in range(batch.count):
        row = get_lane_row(probabilities, lane)
        batch.steps[lane].action = row[0] < (row[1] if uniforms == NULL else uniforms[lane])
        actions[lane] = batch.steps[lane].action
    return failed_lanes


cdef inline f64x4 load_probability_pair(Rows probabilities, int lane, int other_lane) noexcept nogil:
    return concat_low(load(get_lane_row(probabilities, lane)), load(get_lane_row(probabilities, other_lane)))


cdef void compute_score(
    const Distribution* distribution, StepBatch* batch, const double* score_coefficients,
    const double* entropy_coefficients, Matrix out,
) noexcept nogil:
    cdef ScoreArgs args = ScoreArgs(distribution, batch, score_coefficients, NULL, out)
    cdef Rows probabilities = batch.probabilities
    cdef int last = -1 if entropy_coefficients == NULL else batch.count - 1
    cdef int lane
    cdef double derivatives[LANES]
    cdef f64x4 even_lanes, odd_lanes
    score_lanes(&args, Width(2, 1, True))
    for lane in range(0, last + 1, 4):
        even_lanes = load_probability_pair(probabilities, lane, min(lane + 2, last))
        odd_lanes = load_probability_pair(probabilities, min(lane + 1, last), min(lane + 3, last))
        store(
            derivatives + lane,
            compute_entropy_derivative(interleave_even(even_lanes, odd_lanes), interleave_odd(even_lanes, odd_lanes)),
        )
    for lane in range(last + 1):
        store(get_matrix_row(out, lane), multiply_add(
            splat(derivatives[lane] * entropy_coefficients[lane]), set4(-1, 1, 0, 0), load(get_matrix_row(out, lane))
        ))


cdef void init_vtable(Distribution* distribution) noexcept nogil:
    init_discrete_vtable(distribution)
    distribution.evaluate = compute_probabilities
    distribution.sample = sample_actions
    distribution.score = compute_score


vtable_address = export_distribution(init_vtable)
