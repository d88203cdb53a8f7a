"""The categorical distribution: a softmax over the logits."""
from ..rollout.step_batch cimport StepBatch, get_lane_mask
from ..simd.f64x4 cimport f64x4, unlikely
from ..simd.width cimport Width, copy_vectors, dispatch_width
from ..utils.rows cimport get_lane_row, get_matrix_row
from .discrete cimport get_fixed_logit_count, get_lane_width, init_discrete_vtable
from .distribution cimport Distribution, export_distribution
from .softmax cimport argmax_row, exponentiate_logits, fill_uniform, normalize_row, search_cumulative, sum_row


ctypedef struct SamplingArgs:
    const Distribution* distribution
    StepBatch* batch
    const double* uniforms
    double* actions  # NULL to compute only the probabilities


cdef inline unsigned finish_lane(SamplingArgs args, int lane, f64x4* row, Width width) noexcept nogil:
    """Sample an action from the exponentiated logits in `row`, and store the probabilities.

    Return the bit of `lane` if the distribution is invalid, and otherwise 0.
    """
    cdef f64x4* probabilities = <f64x4*>get_lane_row(args.batch.probabilities, lane)
    cdef f64x4 total = sum_row(row, width)
    cdef int action = 0
    if args.uniforms != NULL:  # sample before normalizing, so that the action does not depend on the division
        action = search_cumulative(row, total * args.uniforms[lane], width)
    cdef bint is_valid = normalize_row(row, total, width)
    copy_vectors(probabilities, row, width)
    if unlikely(not is_valid):
        fill_uniform(probabilities, get_lane_mask(args.batch.masks, lane), width.count)
    if args.actions != NULL:
        if unlikely(args.uniforms == NULL or not is_valid):
            action = argmax_row(probabilities, width)
        args.actions[lane] = action
        args.batch.steps[lane].action = action
    return <unsigned>(not is_valid) << lane


cdef inline unsigned sample_lanes(void* raw_args, Width fixed_width) noexcept nogil:
    """Sample all lanes in two short loops whose iterations the CPU can overlap. A single lane stays in registers."""
    cdef SamplingArgs args = (<SamplingArgs*>raw_args)[0]
    cdef const StepBatch* batch = args.batch
    cdef f64x4 registers[2]
    cdef f64x4* row
    cdef int count = batch.count
    cdef int lane
    cdef unsigned failed_lanes = 0
    cdef Width width
    for lane in range(count):
        width = get_lane_width(args.distribution, batch, lane, fixed_width)
        row = &registers[0] if width.is_small else <f64x4*>get_lane_row(batch.probabilities, lane)
        copy_vectors(row, <f64x4*>get_matrix_row(batch.logits, lane), width)
        exponentiate_logits(row, get_lane_mask(batch.masks, lane), width)
        if width.is_small and count == 1:
            return finish_lane(args, 0, row, width)
        copy_vectors(<f64x4*>get_lane_row(batch.probabilities, lane), row, width)
    for lane in range(count):
        width = get_lane_width(args.distribution, batch, lane, fixed_width)
        row = &registers[0] if width.is_small else <f64x4*>get_lane_row(batch.probabilities, lane)
        copy_vectors(row, <f64x4*>get_lane_row(batch.probabilities, lane), width)
        failed_lanes |= finish_lane(args, lane, row, width)
    return failed_lanes


cdef unsigned compute_probabilities(const Distribution* distribution, StepBatch* batch) noexcept nogil:
    cdef SamplingArgs args = SamplingArgs(distribution, batch, NULL, NULL)
    return dispatch_width(sample_lanes, &args, get_fixed_logit_count(distribution))


cdef unsigned sample_actions(
    const Distribution* distribution, StepBatch* batch, const double* uniforms, double* actions
) noexcept nogil:
    cdef SamplingArgs args = SamplingArgs(distribution, batch, uniforms, actions)
    return dispatch_width(sample_lanes, &args, get_fixed_logit_count(distribution))


cdef void init_vtable(Distribution* distribution) noexcept nogil:
    init_discrete_vtable(distribution)
    distribution.evaluate = compute_probabilities
    distribution.sample = sample_actions


vtable_address = export_distribution(init_vtable)
