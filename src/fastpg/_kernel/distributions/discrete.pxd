"""Scores, Fisher information and log probabilities for distributions that store a row of probabilities."""
from ..math.elementary cimport MIN_PROBABILITY, log
from ..rollout.step_batch cimport StepBatch
from ..simd.f64x4 cimport f64x4, load, max4, splat, store
from ..simd.width cimport Width, dispatch_width, make_width
from ..utils.rows cimport Matrix, Rows, get_lane_row, get_matrix_row
from .distribution cimport Distribution
from .softmax cimport add_entropy_gradient, compute_softmax_score


ctypedef struct ScoreArgs:
    const Distribution* distribution
    const StepBatch* batch
    const double* score_coefficients
    const double* entropy_coefficients
    Matrix out


cdef inline Width get_lane_width(
    const Distribution* distribution, const StepBatch* batch, int lane, Width width
) noexcept nogil:
    """Return the width of the logits of `lane`, which is `width` unless the number of candidates varies."""
    if not width.is_small and distribution.has_variable_candidates:
        return make_width(batch.steps[lane].index)
    return width


cdef inline int get_fixed_logit_count(const Distribution* distribution) noexcept nogil:
    """Return the number of logits, or 0 if it varies between steps."""
    return 0 if distribution.has_variable_candidates else distribution.logit_count


cdef inline unsigned score_lanes(void* raw_args, Width fixed_width) noexcept nogil:
    cdef ScoreArgs args = (<ScoreArgs*>raw_args)[0]
    cdef Rows probability_rows = args.batch.probabilities
    cdef int count = args.batch.count
    cdef int lane, q, action
    cdef const f64x4* probabilities
    cdef f64x4* gradient
    cdef f64x4 score_coefficient
    cdef Width width
    for lane in range(count):
        width = get_lane_width(args.distribution, args.batch, lane, fixed_width)
        probabilities = <f64x4*>get_lane_row(probability_rows, lane)
        gradient = <f64x4*>get_matrix_row(args.out, lane)
        score_coefficient = splat(args.score_coefficients[lane])
        action = args.batch.steps[lane].action
        for q in range(width.vector_count):
            gradient[q] = compute_softmax_score(probabilities[q], action, q) * score_coefficient
    if args.entropy_coefficients != NULL:
        for lane in range(count):
            width = get_lane_width(args.distribution, args.batch, lane, fixed_width)
            add_entropy_gradient(
                <f64x4*>get_matrix_row(args.out, lane), <f64x4*>get_lane_row(probability_rows, lane),
                args.entropy_coefficients[lane], width,
            )
    return 0


cdef inline void compute_discrete_score(
    const Distribution* distribution, StepBatch* batch, const double* score_coefficients,
    const double* entropy_coefficients, Matrix out,
) noexcept nogil:
    cdef ScoreArgs args = ScoreArgs(distribution, batch, score_coefficients, entropy_coefficients, out)
    dispatch_width(score_lanes, &args, get_fixed_logit_count(distribution))


cdef inline void compute_fisher_diagonal(const Distribution* distribution, StepBatch* batch, Matrix out) noexcept nogil:
    cdef const f64x4* probabilities
    cdef int lane, q
    for lane in range(batch.count):
        probabilities = <f64x4*>get_lane_row(batch.probabilities, lane)
        for q in range(get_lane_width(distribution, batch, lane, make_width(distribution.logit_count)).vector_count):
            store(get_matrix_row(out, lane) + 4 * q, probabilities[q] * (1.0 - probabilities[q]))


cdef inline void compute_discrete_log_probability(
    const Distribution* distribution, StepBatch* batch, double* out
) noexcept nogil:
    cdef int lane
    for lane in range(batch.count):
        out[lane] = get_lane_row(batch.probabilities, lane)[batch.steps[lane].action]
    for lane in range(0, batch.count, 4):
        store(out + lane, log(max4(splat(MIN_PROBABILITY), load(out + lane))))


cdef inline void write_actions(
    const Distribution* distribution, StepBatch* batch, const double* samples
) noexcept nogil:
    cdef int lane
    for lane in range(batch.count):
        batch.steps[lane].action = <int>samples[lane]


cdef inline void read_actions(const Distribution* distribution, StepBatch* batch, double* samples) noexcept nogil:
    cdef int lane
    for lane in range(batch.count):
        samples[lane] = batch.steps[lane].action


cdef inline void init_discrete_vtable(Distribution* distribution) noexcept nogil:
    distribution.action_size = 1
    distribution.draw_count = 1
    distribution.write_samples = write_actions
    distribution.read_samples = read_actions
    distribution.score = compute_discrete_score
    distribution.fisher_diagonal = compute_fisher_diagonal
    distribution.log_probability = compute_discrete_log_probability
