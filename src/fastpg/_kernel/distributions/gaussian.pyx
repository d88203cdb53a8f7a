"""The diagonal Gaussian distribution. The linear product gives the means, and the last row of θ is ln σ.

A row of `batch.probabilities` holds the means followed by each 1/σ, both padded to a multiple of 4.

With z = (sample − mean)/σ, the score is z/σ for a mean and z² − 1 for ln σ. The entropy gradient is 0 for a mean and 1
for ln σ.
"""
from libc.math cimport M_PI

from ..math.elementary cimport cos, log, sin
from ..rollout.step_batch cimport LANES, StepBatch
from ..simd.f64x4 cimport (
    ALL_ELEMENTS, abs4, f64x4, get_element, get_first, less, load, load_partial, mask_and, movemask, multiply_add,
    reduce_sum4, round_up4, set4, splat, sqrt4, store, store_partial, unlikely,
)
from ..simd.width cimport Width, count_elements, dispatch_exact_width
from ..utils.rows cimport Matrix, Rows, get_lane_row, get_matrix_row
from .distribution cimport ActionMap, Distribution, export_distribution
from .normal cimport MAX_ABS_LOG_STD, GaussianScale, compute_gaussian_scale, map_to_action, round_action
from .vector_action cimport init_vector_action_vtable


ctypedef struct SamplingArgs:
    const Distribution* distribution
    StepBatch* batch
    const double* noise
    double* actions  # NULL to compute only the distribution parameters


ctypedef struct VectorSlice:
    # The four values of a batch that one vector holds: one `dimension` of four lanes starting at `lane` if
    # `spans_lanes`, and otherwise four dimensions of one `lane` starting at `dimension`.
    bint spans_lanes
    Py_ssize_t lane
    Py_ssize_t dimension
    int count  # valid elements; always 4 if `spans_lanes`


cdef void make_noise(const Distribution* distribution, double* uniforms, int count) noexcept nogil:
    """Convert pairs of `uniforms` to standard normals in place with the Box-Muller transform.

    The loops are kept short so that the CPU can overlap their iterations.
    """
    cdef double* radii
    cdef double* angles
    cdef f64x4 radius, angle
    cdef int k, lane
    for k in range(0, distribution.action_size, 2):
        radii = uniforms + k * LANES
        angles = uniforms + (k + 1) * LANES
        for lane in range(0, count, 4):
            store(radii + lane, sqrt4(log(load(radii + lane)) * -2.0))
        for lane in range(0, count, 4):
            radius = load(radii + lane)
            angle = load(angles + lane) * (2 * M_PI)
            store(radii + lane, radius * cos(angle))
            if k + 1 < distribution.action_size:
                store(angles + lane, radius * sin(angle))


cdef inline f64x4 gather(VectorSlice view, Rows rows) noexcept nogil:
    if not view.spans_lanes:
        return load_partial(get_lane_row(rows, view.lane) + view.dimension, view.count)
    return set4(
        get_lane_row(rows, view.lane)[view.dimension], get_lane_row(rows, view.lane + 1)[view.dimension],
        get_lane_row(rows, view.lane + 2)[view.dimension], get_lane_row(rows, view.lane + 3)[view.dimension],
    )


cdef inline void scatter(VectorSlice view, Rows rows, f64x4 values) noexcept nogil:
    """Store `values` in padded `rows`. If the slice spans lanes, storing dimension 0 also zeroes the padding."""
    cdef int i
    if not view.spans_lanes:
        store(get_lane_row(rows, view.lane) + view.dimension, values)
    else:
        for i in range(4):
            if view.dimension:
                get_lane_row(rows, view.lane + i)[view.dimension] = get_element(values, i)
            else:
                store(get_lane_row(rows, view.lane + i), set4(get_element(values, i), 0, 0, 0))


cdef inline f64x4 load_per_dimension(VectorSlice view, const double* values) noexcept nogil:
    return splat(values[view.dimension]) if view.spans_lanes else load(values + view.dimension)


cdef inline f64x4 load_noise(VectorSlice view, const double* noise) noexcept nogil:
    cdef int last = view.count - 1
    noise += view.dimension * LANES + view.lane
    if view.spans_lanes:
        return load(noise)
    return set4(noise[0], noise[min(1, last) * LANES], noise[min(2, last) * LANES], noise[last * LANES])


cdef inline void store_actions(
    VectorSlice view, const ActionMap* action_map, double* actions, int size, f64x4 samples
) noexcept nogil:
    cdef f64x4 values = map_to_action(
        samples, load_per_dimension(view, action_map.center), load_per_dimension(view, action_map.scale),
        load_per_dimension(view, action_map.low), load_per_dimension(view, action_map.high),
    )
    cdef int i
    if unlikely(action_map.rounding_offsets != NULL):
        values = round_action(values, load_per_dimension(view, action_map.rounding_offsets))
    if not view.spans_lanes or size == 1:
        store_partial(actions + view.lane * size + view.dimension, values, view.count)
    else:
        for i in range(4):
            actions[(view.lane + i) * size + view.dimension] = get_element(values, i)


cdef inline GaussianScale compute_slice_std(SamplingArgs args, VectorSlice view) noexcept nogil:
    return compute_gaussian_scale(
        gather(view, Rows(<char**>args.batch.thetas, args.distribution.extra_row_offset * sizeof(double)))
    )


cdef inline unsigned sample_slice(SamplingArgs args, VectorSlice view, GaussianScale scale, int size) noexcept nogil:
    """Sample one slice, and return the bit set of lanes whose mean or σ is out of range."""
    cdef StepBatch* batch = args.batch
    cdef Rows means = Rows(&batch.scratch[0], batch.logits.base - batch.scratch[0])
    cdef Rows parameters = batch.probabilities
    cdef f64x4 sample = gather(view, means)
    cdef f64x4 is_valid = mask_and(less(abs4(sample), splat(1e300)), scale.is_valid)
    cdef unsigned failed_lanes = movemask(is_valid) ^ ALL_ELEMENTS
    if args.actions == NULL or args.distribution.stores_probabilities:
        scatter(view, parameters, sample)
        scatter(view, Rows(parameters.bases, parameters.offset + round_up4(size) * sizeof(double)), scale.inverse_std)
    if args.actions != NULL:
        if args.noise != NULL:
            sample = multiply_add(load_noise(view, args.noise), scale.std, sample)
        if unlikely(failed_lanes):
            sample = mask_and(is_valid, sample)
        scatter(view, batch.samples, sample)
        store_actions(view, args.distribution.action_map, args.actions, size, sample)
    return (failed_lanes if view.spans_lanes else min(failed_lanes, 1U)) << view.lane


cdef inline unsigned sample_lanes(void* raw_args, Width width) noexcept nogil:
    """Sample all lanes, vectorized across lanes for up to two action dimensions and otherwise across dimensions.

    Both layouts give bitwise identical results.
    """
    cdef SamplingArgs args = (<SamplingArgs*>raw_args)[0]
    cdef double** thetas = args.batch.thetas
    cdef int count = args.batch.count
    cdef int aligned_count = count & ~3 if width.is_small and width.count <= 2 else 0
    cdef int lane, k, q
    cdef unsigned failed_lanes = 0
    cdef GaussianScale scale = GaussianScale(splat(0), splat(0), splat(0))
    cdef VectorSlice view
    if aligned_count:
        for k in range(width.count):
            for lane in range(0, aligned_count, 4):
                view = VectorSlice(True, lane, k, 4)
                if lane == 0 or not args.distribution.has_shared_theta:
                    scale = compute_slice_std(args, view)
                failed_lanes |= sample_slice(args, view, scale, width.count)
    for q in range(width.vector_count):
        for lane in range(aligned_count, count):
            view = VectorSlice(False, lane, 4 * q, count_elements(width, q))
            if lane == aligned_count or thetas[lane] != thetas[lane - 1]:
                scale = compute_slice_std(args, view)
            failed_lanes |= sample_slice(args, view, scale, width.count)
    return failed_lanes


cdef unsigned sample_actions(
    const Distribution* distribution, StepBatch* batch, const double* noise, double* actions
) noexcept nogil:
    cdef SamplingArgs args = SamplingArgs(distribution, batch, noise, actions)
    return dispatch_exact_width(sample_lanes, &args, distribution.action_size)


cdef unsigned compute_parameters(const Distribution* distribution, StepBatch* batch) noexcept nogil:
    cdef SamplingArgs args = SamplingArgs(distribution, batch, NULL, NULL)
    return dispatch_exact_width(sample_lanes, &args, distribution.action_size)


cdef inline f64x4 load_inverse_std(const StepBatch* batch, int lane, Py_ssize_t k, Py_ssize_t size) noexcept nogil:
    return load(get_lane_row(batch.probabilities, lane) + round_up4(size) + k)


cdef inline f64x4 compute_z_score(const StepBatch* batch, int lane, Py_ssize_t k, Py_ssize_t size) noexcept nogil:
    """Return (sample − mean)/σ for four dimensions of `lane`, starting at `k`. Padding elements are undefined."""
    cdef f64x4 sample = load(get_lane_row(batch.samples, lane) + k)
    cdef f64x4 deviation = sample - load(get_lane_row(batch.probabilities, lane) + k)
    return deviation * load_inverse_std(batch, lane, k, size)


cdef void compute_score(
    const Distribution* distribution, StepBatch* batch, const double* score_coefficients,
    const double* entropy_coefficients, Matrix out,
) noexcept nogil:
    cdef Py_ssize_t size = distribution.action_size
    cdef Py_ssize_t log_std_offset = distribution.extra_gradient_offset
    cdef Py_ssize_t k
    cdef double* row
    cdef double entropy_coefficient
    cdef f64x4 z, scaled_z
    cdef int lane
    for k in range(0, size, 4):
        for lane in range(batch.count):
            row = get_matrix_row(out, lane) + k
            z = compute_z_score(batch, lane, k, size)
            scaled_z = z * score_coefficients[lane]
            store(row, scaled_z * load_inverse_std(batch, lane, k, size))
            entropy_coefficient = 0 if entropy_coefficients == NULL else entropy_coefficients[lane]
            store(
                row + log_std_offset, multiply_add(scaled_z, z, splat(entropy_coefficient - score_coefficients[lane]))
            )


cdef void compute_fisher_diagonal(const Distribution* distribution, StepBatch* batch, Matrix out) noexcept nogil:
    cdef Py_ssize_t size = distribution.action_size
    cdef Py_ssize_t k
    cdef f64x4 inverse_std
    cdef int lane
    for lane in range(batch.count):
        for k in range(0, size, 4):
            inverse_std = load_inverse_std(batch, lane, k, size)
            store(get_matrix_row(out, lane) + k, inverse_std * inverse_std)
            store(get_matrix_row(out, lane) + k + distribution.extra_gradient_offset, splat(2))


cdef inline double sum_first_elements(f64x4 values, Py_ssize_t count) noexcept nogil:
    return get_first(reduce_sum4(mask_and(less(set4(0, 1, 2, 3), splat(count)), values)))


cdef void compute_log_probability(const Distribution* distribution, StepBatch* batch, double* out) noexcept nogil:
    cdef Py_ssize_t size = distribution.action_size
    cdef Py_ssize_t k
    cdef f64x4 log_inverse_std = splat(0)
    cdef f64x4 z
    cdef int lane
    for lane in range(batch.count):
        out[lane] = -0.9189385332046728 * size  # ln √(2π)
    for k in range(0, size, 4):
        for lane in range(batch.count):
            if lane == 0 or not distribution.has_shared_theta:
                log_inverse_std = log(load_inverse_std(batch, lane, k, size))
            z = compute_z_score(batch, lane, k, size)
            out[lane] += sum_first_elements(multiply_add(z * -0.5, z, log_inverse_std), size - k)


cdef void compute_score_bound(const Distribution* distribution, StepBatch* batch, double* out) noexcept nogil:
    cdef Py_ssize_t size = distribution.action_size
    cdef Py_ssize_t k
    cdef f64x4 z
    cdef int lane
    for lane in range(batch.count):
        out[lane] = 1
        for k in range(0, size, 4):
            z = abs4(compute_z_score(batch, lane, k, size))
            out[lane] += sum_first_elements(z * (z + load_inverse_std(batch, lane, k, size)), size - k)


cdef void init_vtable(Distribution* distribution) noexcept nogil:
    init_vector_action_vtable(distribution, distribution.logit_count)
    distribution.evaluate = compute_parameters
    distribution.sample = sample_actions
    distribution.score = compute_score
    distribution.fisher_diagonal = compute_fisher_diagonal
    distribution.log_probability = compute_log_probability
    distribution.score_bound = compute_score_bound
    distribution.make_noise = make_noise
    distribution.draw_count = (distribution.action_size + 1) & ~1
    distribution.group_count = 0
    distribution.extra_row_count = 1
    distribution.extra_row_limit = MAX_ABS_LOG_STD
    distribution.extra_parameter_count = 2 * round_up4(distribution.action_size) - distribution.action_size


vtable_address = export_distribution(init_vtable)
