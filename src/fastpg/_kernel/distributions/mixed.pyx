"""The distribution for mixed actions: the product of a `factored` and a `gaussian` distribution.

The softmax groups take the first logits, and the Gaussian takes the last `mean_count`. A row of `batch.probabilities`
has the parameters of both parts in the same order. Samples and actions are in the order of the action space instead, so
each part works on its own copy of its components.
"""
from libc.string cimport memcpy, memset

from ..rollout.step_batch cimport LANES, StepBatch
from ..simd.f64x4 cimport f64x4, load, round_up4, store_partial
from ..utils.rows cimport Matrix, Rows, get_lane_row, get_matrix_row
from .distribution cimport ActionMap, Distribution, InitDistribution, export_distribution, get_mask_size
from .normal cimport map_to_action, round_action
from .vector_action cimport init_vector_action_vtable

from fastpg._kernel import get_vtable_address

cdef InitDistribution init_factored = <InitDistribution><size_t>get_vtable_address("factored")
cdef InitDistribution init_gaussian = <InitDistribution><size_t>get_vtable_address("gaussian")


cdef enum:
    SOFTMAX
    GAUSSIAN
    PART_COUNT


ctypedef struct Part:
    Distribution distribution
    Py_ssize_t first_logit
    Py_ssize_t first_component  # in `component_indices`, which is also the index of the part's first draw
    Py_ssize_t sample_offset  # in a row of `Composition.samples`


ctypedef struct Composition:
    Part parts[PART_COUNT]
    char* samples[LANES]  # the components of each lane in the order of the parts, each of which is padded
    Matrix scores  # for each lane, one part's gradient for its logits and then for ln σ
    StepBatch* batch
    # The fields of `batch` that `select_part` replaces:
    Rows batch_samples
    Rows batch_probabilities
    Matrix batch_logits


cdef inline Py_ssize_t get_sample_row_size(const Distribution* distribution) noexcept nogil:
    return round_up4(distribution.group_count) + round_up4(distribution.mean_count)


cdef inline Py_ssize_t get_score_row_size(const Distribution* distribution) noexcept nogil:
    return 2 * round_up4(distribution.logit_count)


cdef void init_part(Part* part, const Distribution* whole, int index) noexcept nogil:
    cdef bint is_gaussian = index == GAUSSIAN
    cdef Distribution* distribution = &part.distribution
    part.first_logit = is_gaussian * get_mask_size(whole)
    part.first_component = is_gaussian * whole.group_count
    part.sample_offset = round_up4(part.first_component)
    distribution[0] = whole[0]
    distribution.logit_count = whole.mean_count if is_gaussian else get_mask_size(whole)
    distribution.extra_row_offset += part.first_logit
    distribution.extra_gradient_offset = round_up4(whole.logit_count)
    if is_gaussian:
        init_gaussian(distribution)
    else:
        init_factored(distribution)


cdef void begin_composition(
    Composition* composition, const Distribution* distribution, StepBatch* batch
) noexcept nogil:
    """Divide the scratch space into the softmax's own, the samples and the scores."""
    cdef Py_ssize_t row_size = get_sample_row_size(distribution)
    cdef int index, lane
    for index in range(PART_COUNT):
        init_part(&composition.parts[index], distribution, index)
    cdef double* samples = distribution.scratch + composition.parts[SOFTMAX].distribution.scratch_size
    for lane in range(batch.count):
        composition.samples[lane] = <char*>(samples + lane * row_size)
    composition.scores = Matrix(<char*>(samples + LANES * row_size), get_score_row_size(distribution) * sizeof(double))
    composition.batch = batch
    composition.batch_samples = batch.samples
    composition.batch_probabilities = batch.probabilities
    composition.batch_logits = batch.logits


cdef const Distribution* select_part(Composition* composition, int index) noexcept nogil:
    """Point the batch at the logits, parameters and samples of one part, and return that part's distribution."""
    cdef Part* part = &composition.parts[index]
    cdef StepBatch* batch = composition.batch
    batch.samples = Rows(&composition.samples[0], part.sample_offset * sizeof(double))
    batch.probabilities.offset = composition.batch_probabilities.offset + part.first_logit * sizeof(double)
    batch.logits.base = composition.batch_logits.base + part.first_logit * sizeof(double)
    return &part.distribution


cdef void end_composition(const Composition* composition) noexcept nogil:
    composition.batch.samples = composition.batch_samples
    composition.batch.probabilities = composition.batch_probabilities
    composition.batch.logits = composition.batch_logits


cdef void transfer_samples(const Composition* composition, bint is_store) noexcept nogil:
    """Copy each part's components from the step records, or to them if `is_store`."""
    cdef const Part* part
    cdef double* component
    cdef double* recorded
    cdef int index, k, lane
    for index in range(PART_COUNT):
        part = &composition.parts[index]
        for k in range(part.distribution.action_size):
            for lane in range(composition.batch.count):
                component = <double*>composition.samples[lane] + part.sample_offset + k
                recorded = get_lane_row(composition.batch_samples, lane)
                recorded += part.distribution.component_indices[part.first_component + k]
                if is_store:
                    recorded[0] = component[0]
                else:
                    component[0] = recorded[0]


cdef void write_actions(const Distribution* distribution, const StepBatch* batch, double* actions) noexcept nogil:
    """Map the recorded samples to `actions`. The map of a discrete component only adds its first value."""
    cdef const ActionMap* action_map = distribution.action_map
    cdef int size = distribution.action_size
    cdef int k, lane
    cdef f64x4 action
    for k in range(0, size, 4):
        for lane in range(batch.count):
            action = map_to_action(
                load(get_lane_row(batch.samples, lane) + k), load(action_map.center + k), load(action_map.scale + k),
                load(action_map.low + k), load(action_map.high + k),
            )
            if action_map.rounding_offsets != NULL:
                action = round_action(action, load(action_map.rounding_offsets + k))
            store_partial(actions + lane * size + k, action, min(size - k, 4))


cdef void make_noise(const Distribution* distribution, double* uniforms, int count) noexcept nogil:
    cdef Part gaussian
    init_part(&gaussian, distribution, GAUSSIAN)
    gaussian.distribution.make_noise(&gaussian.distribution, uniforms + gaussian.first_component * LANES, count)


cdef unsigned sample_actions(
    const Distribution* distribution, StepBatch* batch, const double* noise, double* actions
) noexcept nogil:
    """Sample both parts. The softmax is first, because the padding of its probabilities overlaps the means."""
    cdef Composition composition
    cdef const Distribution* part
    cdef const double* part_noise
    cdef unsigned failed_lanes = 0
    cdef int index
    begin_composition(&composition, distribution, batch)
    for index in range(PART_COUNT):
        part = select_part(&composition, index)
        part_noise = noise if noise == NULL else noise + composition.parts[index].first_component * LANES
        failed_lanes |= part.sample(part, batch, part_noise, actions)  # `write_actions` replaces these actions
    end_composition(&composition)
    transfer_samples(&composition, True)
    write_actions(distribution, batch, actions)
    return failed_lanes


cdef unsigned compute_parameters(const Distribution* distribution, StepBatch* batch) noexcept nogil:
    cdef Composition composition
    cdef const Distribution* part
    cdef unsigned failed_lanes = 0
    cdef int index
    begin_composition(&composition, distribution, batch)
    for index in range(PART_COUNT):
        part = select_part(&composition, index)
        failed_lanes |= part.evaluate(part, batch)
    end_composition(&composition)
    return failed_lanes


cdef void compute_log_probability(const Distribution* distribution, StepBatch* batch, double* out) noexcept nogil:
    cdef Composition composition
    cdef const Distribution* part
    cdef double terms[PART_COUNT][LANES]
    cdef int index, lane
    begin_composition(&composition, distribution, batch)
    transfer_samples(&composition, False)
    for index in range(PART_COUNT):
        part = select_part(&composition, index)
        part.log_probability(part, batch, terms[index])
    end_composition(&composition)
    for lane in range(batch.count):
        out[lane] = terms[SOFTMAX][lane] + terms[GAUSSIAN][lane]


cdef void compute_score(
    const Distribution* distribution, StepBatch* batch, const double* score_coefficients,
    const double* entropy_coefficients, Matrix out,
) noexcept nogil:
    """Concatenate the parts' scores. The softmax columns of θ's last row are unused, so their gradient is 0."""
    cdef Composition composition
    cdef const Distribution* part
    cdef const double* score
    cdef double* row
    cdef size_t byte_count
    cdef int index, lane
    begin_composition(&composition, distribution, batch)
    transfer_samples(&composition, False)
    for index in range(PART_COUNT):
        part = select_part(&composition, index)
        part.score(part, batch, score_coefficients, entropy_coefficients, composition.scores)
        byte_count = part.logit_count * sizeof(double)
        for lane in range(batch.count):
            score = get_matrix_row(composition.scores, lane)
            row = get_matrix_row(out, lane) + composition.parts[index].first_logit
            memcpy(row, score, byte_count)
            if index == GAUSSIAN:
                memcpy(row + distribution.extra_gradient_offset, score + part.extra_gradient_offset, byte_count)
            else:
                memset(row + distribution.extra_gradient_offset, 0, byte_count)
    end_composition(&composition)


cdef void init_vtable(Distribution* distribution) noexcept nogil:
    """Fill in the functions that PPO and the queries of a policy call. No other algorithm accepts mixed actions."""
    cdef Part softmax, gaussian
    init_part(&softmax, distribution, SOFTMAX)
    init_part(&gaussian, distribution, GAUSSIAN)
    init_vector_action_vtable(distribution, distribution.group_count + distribution.mean_count)
    distribution.evaluate = compute_parameters
    distribution.sample = sample_actions
    distribution.score = compute_score
    distribution.log_probability = compute_log_probability
    distribution.make_noise = make_noise
    distribution.draw_count = softmax.distribution.draw_count + gaussian.distribution.draw_count
    distribution.extra_row_count = 1
    distribution.extra_row_limit = gaussian.distribution.extra_row_limit
    distribution.extra_parameter_count = gaussian.distribution.extra_parameter_count
    distribution.scratch_size = softmax.distribution.scratch_size + LANES * (
        get_sample_row_size(distribution) + get_score_row_size(distribution)
    )


vtable_address = export_distribution(init_vtable)
