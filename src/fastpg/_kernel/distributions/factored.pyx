"""The distribution for multi-discrete actions: an independent softmax over each group of logits.

Groups are short and unaligned, so each vector holds one column for four lanes. A single lane is broadcast across its
vectors, and four of its columns are packed together only for `exp`. Both layouts give bitwise identical results.
"""
from libc.math cimport INFINITY
from libc.stdint cimport uint8_t
from libc.string cimport memset

from ..math.elementary cimport MIN_PROBABILITY, exp, log
from ..rollout.step_batch cimport LANES, StepBatch, get_lane_mask
from ..simd.f64x4 cimport (
    ALL_ELEMENTS, abs4, f64x4, get_element, get_first, less, load, make_zero_byte_mask, mask_and, max4, movemask,
    round_up4, set4, splat, store, transpose, unlikely, where,
)
from ..simd.vectors cimport add_scaled, copy_padded
from ..simd.width cimport make_width
from ..utils.rows cimport Matrix, Rows, get_lane_row, get_matrix_row
from .discrete cimport compute_fisher_diagonal
from .distribution cimport Distribution, export_distribution
from .softmax cimport MAX_UNSHIFTED_LOGIT, add_entropy_gradient, make_one_hot
from .vector_action cimport init_vector_action_vtable


cdef inline f64x4 load_masked_logits(const StepBatch* batch, int lane, Py_ssize_t column) noexcept nogil:
    cdef const uint8_t* mask = get_lane_mask(batch.masks, lane)
    cdef f64x4 logits = load(get_matrix_row(batch.logits, lane) + column)
    return logits if mask == NULL else where(make_zero_byte_mask(mask + column), splat(-INFINITY), logits)


cdef inline void broadcast_columns(f64x4* columns, f64x4 values) noexcept nogil:
    cdef int i
    for i in range(4):
        columns[i] = splat(get_element(values, i))


cdef inline f64x4 pack_columns(const f64x4* columns) noexcept nogil:
    return set4(get_first(columns[0]), get_first(columns[1]), get_first(columns[2]), get_first(columns[3]))


cdef void subtract_group_max(const Distribution* distribution, f64x4* group) noexcept nogil:
    """Subtract each group's maximum logit where that is needed to keep `exp` in range. Probabilities do not change."""
    cdef Py_ssize_t a, group_index
    cdef f64x4 max_logit
    for group_index in range(distribution.group_count):
        max_logit = compute_group_max(group, distribution.group_sizes[group_index])
        max_logit = where(less(abs4(max_logit), splat(MAX_UNSHIFTED_LOGIT)), splat(0), max_logit)
        for a in range(distribution.group_sizes[group_index]):
            group[a] = group[a] - max_logit
        group += distribution.group_sizes[group_index]


cdef inline f64x4 compute_group_max(const f64x4* group, Py_ssize_t size) noexcept nogil:
    cdef f64x4 max_logit = group[0]
    cdef Py_ssize_t a
    for a in range(1, size):
        max_logit = max4(max_logit, group[a])
    return max_logit


cdef inline void exponentiate_columns(
    const Distribution* distribution, const StepBatch* batch, int lane, int count
) noexcept nogil:
    """Fill the scratch space with the unnormalized probabilities of `count` lanes from `lane`, one vector per logit."""
    cdef f64x4* columns = <f64x4*>distribution.scratch
    cdef Py_ssize_t logit_count = distribution.logit_count
    cdef Py_ssize_t a
    cdef f64x4 rows[4]
    cdef f64x4 max_abs_logit = splat(0)
    cdef f64x4 row
    cdef int i
    if count == 1:
        for a in range(0, logit_count, 4):
            row = load_masked_logits(batch, lane, a)
            max_abs_logit = max4(max_abs_logit, mask_and(less(set4(0, 1, 2, 3), splat(logit_count - a)), abs4(row)))
            broadcast_columns(columns + a, exp(row))
        if movemask(less(max_abs_logit, splat(MAX_UNSHIFTED_LOGIT))) == ALL_ELEMENTS:
            return
    for a in range(0, logit_count, 4):
        for i in range(4):
            rows[i] = load_masked_logits(batch, lane + min(i, count - 1), a)
        row = max4(max4(abs4(rows[0]), abs4(rows[1])), max4(abs4(rows[2]), abs4(rows[3])))
        max_abs_logit = max4(max_abs_logit, mask_and(less(set4(0, 1, 2, 3), splat(logit_count - a)), row))
        transpose(rows)
        columns[a] = rows[0]
        columns[a + 1] = rows[1]
        columns[a + 2] = rows[2]
        columns[a + 3] = rows[3]
    if movemask(less(max_abs_logit, splat(MAX_UNSHIFTED_LOGIT))) != ALL_ELEMENTS:
        subtract_group_max(distribution, columns)
    for a in range(logit_count):
        columns[a] = exp(columns[a])


cdef inline f64x4 sample_group(
    f64x4* group, Py_ssize_t size, f64x4 uniform, bint is_greedy, f64x4* total
) noexcept nogil:
    """Sample an index from `group`, or return the first maximum if `is_greedy`, and normalize `group` in place."""
    cdef f64x4 index = splat(0)
    cdef f64x4 cumulative = splat(0)
    cdef f64x4 threshold
    cdef Py_ssize_t a
    total[0] = group[0]
    for a in range(1, size):
        total[0] = total[0] + group[a]
    threshold = compute_group_max(group, size) if unlikely(is_greedy) else total[0] * uniform
    cdef f64x4 inverse_total = splat(1) / total[0]
    for a in range(size):
        cumulative = max4(cumulative, group[a]) if unlikely(is_greedy) else cumulative + group[a]
        index = index + mask_and(less(cumulative, threshold), splat(1))
        group[a] = group[a] * inverse_total
    return index


cdef inline unsigned sample_four_lanes(
    const Distribution* distribution, StepBatch* batch, const double* uniforms, double* actions, int lane,
    bint is_single_lane,
) noexcept nogil:
    cdef f64x4* columns = <f64x4*>distribution.scratch
    cdef f64x4* group = columns
    cdef int count = 1 if is_single_lane else min(batch.count - lane, 4)
    cdef int group_count = distribution.group_count
    cdef int i
    cdef f64x4 uniform = splat(0)
    cdef f64x4 index, action, total
    cdef double* samples[4]
    cdef Py_ssize_t a, group_index
    cdef unsigned failed_lanes = 0
    if actions != NULL:
        for i in range(1 if is_single_lane else 4):  # unused lanes write their samples to their rows of `actions`
            samples[i] = get_lane_row(batch.samples, lane + i) if i < count else actions + (lane + i) * group_count
    exponentiate_columns(distribution, batch, lane, count)
    for group_index in range(group_count):
        if uniforms != NULL:
            if is_single_lane:
                uniform = splat(uniforms[group_index * LANES + lane])
            else:
                uniform = load(uniforms + group_index * LANES + lane)
        index = sample_group(
            group, distribution.group_sizes[group_index], uniform, uniforms == NULL and actions != NULL, &total
        )
        index = mask_and(less(splat(0), total), index)
        failed_lanes |= movemask(less(splat(0), total)) ^ ALL_ELEMENTS
        action = index if actions == NULL else index + distribution.action_map.center[group_index]
        if actions != NULL:
            for i in range(1 if is_single_lane else 4):
                samples[i][group_index] = get_element(index, i)
                actions[(lane + i) * group_count + group_index] = get_element(action, i)
        group += distribution.group_sizes[group_index]
    if actions == NULL or distribution.stores_probabilities:
        for a in range(0, distribution.logit_count, 4):
            if is_single_lane:
                store(get_lane_row(batch.probabilities, lane) + a, pack_columns(columns + a))
            else:
                transpose(columns + a)
                for i in range(count):
                    store(get_lane_row(batch.probabilities, lane + i) + a, columns[a + i])
    return (failed_lanes & ((1U << count) - 1)) << lane


cdef unsigned sample_actions(
    const Distribution* distribution, StepBatch* batch, const double* uniforms, double* actions
) noexcept nogil:
    cdef unsigned failed_lanes = 0
    cdef int lane
    if batch.count == 1:
        return sample_four_lanes(distribution, batch, uniforms, actions, 0, True)
    for lane in range(0, batch.count, 4):
        failed_lanes |= sample_four_lanes(distribution, batch, uniforms, actions, lane, False)
    return failed_lanes


cdef unsigned compute_probabilities(const Distribution* distribution, StepBatch* batch) noexcept nogil:
    if batch.count == 1:
        return sample_four_lanes(distribution, batch, NULL, NULL, 0, True)
    return sample_actions(distribution, batch, NULL, NULL)


cdef void add_entropy_gradients(
    const Distribution* distribution, double* out, const double* row, double entropy_coefficient
) noexcept nogil:
    cdef double* probabilities = distribution.scratch
    cdef double* gradient = probabilities + round_up4(distribution.logit_count)
    cdef int group_index, size
    for group_index in range(distribution.group_count):
        size = distribution.group_sizes[group_index]
        copy_padded(probabilities, row, size)
        memset(gradient, 0, round_up4(size) * sizeof(double))
        add_entropy_gradient(<f64x4*>gradient, <f64x4*>probabilities, entropy_coefficient, make_width(size))
        add_scaled(out, gradient, 1, size)
        out = out + size
        row = row + size


cdef void compute_score(
    const Distribution* distribution, StepBatch* batch, const double* score_coefficients,
    const double* entropy_coefficients, Matrix out,
) noexcept nogil:
    cdef int start = 0
    cdef int count = batch.count
    cdef int lane, group_index, q, column
    cdef Rows probabilities = batch.probabilities
    cdef Rows samples = batch.samples
    cdef Py_ssize_t logit_count = distribution.logit_count
    for lane in range(count):
        for q in range(0, logit_count, 4):
            store(
                get_matrix_row(out, lane) + q, load(get_lane_row(probabilities, lane) + q) * -score_coefficients[lane]
            )
    for group_index in range(distribution.group_count):
        for lane in range(count):
            column = start + <int>get_lane_row(samples, lane)[group_index]
            if count == 1:  # the row is loaded immediately afterwards, and a scalar store would stall that load
                (<f64x4*>get_matrix_row(out, 0))[column >> 2] += make_one_hot(
                    column, column >> 2, score_coefficients[0]
                )
            else:
                get_matrix_row(out, lane)[column] += score_coefficients[lane]
        start += distribution.group_sizes[group_index]
    if entropy_coefficients != NULL:
        for lane in range(count):
            add_entropy_gradients(
                distribution, get_matrix_row(out, lane), get_lane_row(batch.probabilities, lane),
                entropy_coefficients[lane],
            )


cdef void compute_log_probability(const Distribution* distribution, StepBatch* batch, double* out) noexcept nogil:
    cdef double probabilities[LANES]
    cdef int start = 0
    cdef int lane, group_index
    for lane in range(LANES):
        out[lane] = 0
        probabilities[lane] = 1
    for group_index in range(distribution.group_count):
        for lane in range(batch.count):
            probabilities[lane] = get_lane_row(batch.probabilities, lane)[
                start + <int>get_lane_row(batch.samples, lane)[group_index]
            ]
        for lane in range(0, batch.count, 4):
            store(out + lane, load(out + lane) + log(max4(splat(MIN_PROBABILITY), load(probabilities + lane))))
        start += distribution.group_sizes[group_index]


cdef void init_vtable(Distribution* distribution) noexcept nogil:
    init_vector_action_vtable(distribution, distribution.group_count)
    distribution.evaluate = compute_probabilities
    distribution.sample = sample_actions
    distribution.score = compute_score
    distribution.fisher_diagonal = compute_fisher_diagonal
    distribution.log_probability = compute_log_probability
    distribution.scratch_size = 4 * round_up4(distribution.logit_count)


vtable_address = export_distribution(init_vtable)
