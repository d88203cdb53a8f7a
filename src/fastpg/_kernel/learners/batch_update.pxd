"""The update at the end of a batch, which moves θ along the mean gradient, directly or with Adam."""
from libc.math cimport fabs
from libc.string cimport memcpy

from ..distributions.distribution cimport Distribution
from ..distributions.softmax cimport add_entropy_from_logits
from ..math.elementary cimport power
from ..policy.critic cimport POLICY_FEATURES
from ..simd.f64x4 cimport (
    abs4, f64x4, flush_to_zero, get_first, less_equal, movemask, multiply_add, reduce_sum4, splat, sqrt4, unlikely,
)
from ..simd.width cimport Width, dispatch_width, load_row_vector, store_row_vector
from ..utils.rollback cimport is_overflow_safe
from ..utils.row_set cimport RowSet, clear_row_set, count_members, get_member_offset, view_row_set
from ..utils.rows cimport get_matrix_row
from ..utils.status cimport DIVERGED, OK
from .action_counts cimport center_counts, finalize_rows
from .learner cimport Counters, Learner
from .pending_steps cimport flush_pending
from .settings cimport CRITIC, compute_step_size
from .workspace cimport Workspace, get_array


cdef extern from *:
    # The default constants of Kingma and Ba (2015). The complements are literals, since 1 − 0.9 does not round to 0.1.
    double ADAM_BETA1 "0.9"
    double ADAM_BETA2 "0.999"
    double ADAM_ONE_MINUS_BETA1 "0.1"
    double ADAM_ONE_MINUS_BETA2 "0.001"
    double ADAM_EPSILON "1e-8"

cdef enum:
    ADAM_STEP_BOUND = 10  # an Adam step is smaller than this multiple of α
    ALL_ELEMENTS_MASK = 15  # `movemask` of four true elements

cdef enum:
    # Indices of the algorithm's arrays.
    GRADIENT
    FROZEN_CRITIC  # the critic's weights at the start of the batch
    ADAM_MEAN
    ADAM_SQUARE
    TOUCHED_ROWS
    VISIT_COUNTS  # visits per table row whose entropy gradient has not been added yet


ctypedef struct BatchUpdate:
    Workspace* workspace
    Learner* learner
    RowSet touched_rows
    bint is_corrupt  # the gradient includes part of a failed episode


cdef inline bint is_sampling_gradients(const Workspace* workspace) noexcept nogil:
    """Return whether batch gradients are only written to `gradient_estimates`, with θ unchanged."""
    return workspace.learners.gradient_estimates.base != NULL


cdef inline RowSet get_touched_rows(const Workspace* workspace, const Learner* learner) noexcept nogil:
    return view_row_set(
        get_array(workspace, learner, TOUCHED_ROWS), workspace.policy.row_count, workspace.policy.column_count
    )


cdef inline void finalize_gradient_row(
    Workspace* workspace, Learner* learner, Py_ssize_t row, const f64x4* probabilities, Width width
) noexcept nogil:
    """Convert the weighted action counts of `row` to a gradient, and add its deferred entropy gradient."""
    cdef double* gradient = get_array(workspace, learner, GRADIENT) + row * width.count
    cdef double* visit_counts = get_array(workspace, learner, VISIT_COUNTS)
    cdef double entropy_coefficient
    center_counts(gradient, probabilities, width)
    if visit_counts != NULL:
        entropy_coefficient = visit_counts[row] * workspace.settings.entropy
        visit_counts[row] = 0
        add_entropy_from_logits(
            learner.theta + row * width.count, probabilities, gradient, splat(entropy_coefficient), width
        )


cdef inline bint has_action_counts(
    const Workspace* workspace, const Learner* learner, Py_ssize_t row, Width width
) noexcept nogil:
    """Return whether `row` has any nonzero action count or visit count."""
    cdef const double* gradient = get_array(workspace, learner, GRADIENT) + row * width.count
    cdef const double* visit_counts = get_array(workspace, learner, VISIT_COUNTS)
    cdef unsigned zero_mask = ALL_ELEMENTS_MASK
    cdef int v
    for v in range(width.vector_count):
        zero_mask &= movemask(less_equal(abs4(load_row_vector(gradient, v, width)), splat(0)))
    return (zero_mask != ALL_ELEMENTS_MASK) | (visit_counts != NULL and visit_counts[row] != 0)


cdef inline unsigned finalize_gradient(void* arguments, Width width) noexcept nogil:
    cdef BatchUpdate update = (<BatchUpdate*>arguments)[0]
    return finalize_rows(
        finalize_gradient_row, has_action_counts, update.workspace, update.learner, update.touched_rows, width
    )


cdef inline bint is_update_bounded(BatchUpdate update, double alpha, Width width) noexcept nogil:
    """Return whether the gradient can be applied to θ with step size `alpha` without overflow."""
    cdef const double* gradient = get_array(update.workspace, update.learner, GRADIENT)
    cdef f64x4 abs_sums = splat(0)
    cdef Py_ssize_t i, v
    for i in range(count_members(update.touched_rows)):
        for v in range(width.vector_count):
            abs_sums = abs_sums + abs4(load_row_vector(gradient + get_member_offset(update.touched_rows, i), v, width))
    cdef double gradient_norm = get_first(reduce_sum4(abs_sums)) / update.workspace.settings.batch
    if update.workspace.settings.uses_adam:
        return is_overflow_safe(gradient_norm * gradient_norm) and is_overflow_safe(ADAM_STEP_BOUND * alpha)
    return is_overflow_safe(alpha * gradient_norm)


cdef inline bint is_update_within_limit(BatchUpdate update, double alpha) noexcept nogil:
    """Return whether the distribution's extra row of θ stays within `extra_row_limit` after the update."""
    cdef const Distribution* distribution = &update.workspace.policy.distribution
    cdef const double* gradient = get_array(update.workspace, update.learner, GRADIENT)
    cdef Py_ssize_t start = distribution.extra_row_offset
    cdef double theta, updated_theta, bound
    cdef Py_ssize_t offset
    for offset in range(start, start + distribution.extra_row_count * distribution.action_size):
        theta = update.learner.theta[offset]
        updated_theta = theta + alpha * gradient[offset] / update.workspace.settings.batch
        bound = fabs(theta) + ADAM_STEP_BOUND * alpha if update.workspace.settings.uses_adam else fabs(updated_theta)
        if bound > distribution.extra_row_limit:
            return False
    return True


cdef inline f64x4 compute_adam_direction(
    double* first_moments, double* second_moments, Py_ssize_t v, f64x4 gradient, const double* bias_corrections,
    Width width,
) noexcept nogil:
    """Update both moment estimates, and return the Adam direction (Kingma and Ba, 2015, algorithm 1)."""
    cdef f64x4 first_moment = load_row_vector(first_moments, v, width) * ADAM_BETA1 + gradient * ADAM_ONE_MINUS_BETA1
    cdef f64x4 second_moment = (
        load_row_vector(second_moments, v, width) * ADAM_BETA2 + gradient * gradient * ADAM_ONE_MINUS_BETA2
    )
    store_row_vector(first_moments, v, flush_to_zero(first_moment), width)
    store_row_vector(second_moments, v, flush_to_zero(second_moment), width)
    return first_moment * bias_corrections[0] / (sqrt4(second_moment * bias_corrections[1]) + ADAM_EPSILON)


cdef inline unsigned apply_gradient(void* arguments, Width width) noexcept nogil:
    """Apply the mean gradient to θ, and reset the gradient to zero.

    Return False, with θ unchanged, if the batch is corrupt or the update could overflow.
    """
    cdef BatchUpdate update = (<BatchUpdate*>arguments)[0]
    cdef const Workspace* workspace = update.workspace
    cdef const Counters* counters = update.learner.counters
    cdef double* gradient = get_array(workspace, update.learner, GRADIENT)
    cdef double* first_moments = get_array(workspace, update.learner, ADAM_MEAN)
    cdef double* second_moments = get_array(workspace, update.learner, ADAM_SQUARE)
    cdef double* theta = update.learner.theta
    cdef double alpha = compute_step_size(workspace.settings.alpha, counters.update_count)
    cdef double inverse_batch_size = 1.0 / workspace.settings.batch
    if unlikely(is_sampling_gradients(workspace)):
        theta = get_matrix_row(
            workspace.learners.gradient_estimates, counters.episode_count // workspace.settings.batch
        )
        alpha = 1
    cdef bint is_valid = not update.is_corrupt
    cdef double bias_corrections[2]
    cdef f64x4 direction, updated_theta
    cdef Py_ssize_t i, v, offset
    is_valid = is_valid and is_update_bounded(update, alpha, width) and (
        is_sampling_gradients(workspace) or is_update_within_limit(update, alpha)
    )
    bias_corrections[0] = 1 / (1 - power(ADAM_BETA1, counters.update_count + 1)) if first_moments != NULL else 1
    bias_corrections[1] = 1 / (1 - power(ADAM_BETA2, counters.update_count + 1)) if first_moments != NULL else 1
    for i in range(count_members(update.touched_rows)):
        offset = get_member_offset(update.touched_rows, i)
        for v in range(width.vector_count):
            direction = load_row_vector(gradient + offset, v, width) * inverse_batch_size
            store_row_vector(gradient + offset, v, splat(0), width)
            if is_valid:
                if first_moments != NULL:
                    direction = compute_adam_direction(
                        first_moments + offset, second_moments + offset, v, direction, bias_corrections, width
                    )
                updated_theta = multiply_add(splat(alpha), direction, load_row_vector(theta + offset, v, width))
                store_row_vector(theta + offset, v, updated_theta, width)
    return is_valid


cdef inline void copy_critic(
    const Workspace* workspace, RowSet touched_rows, double* target, double* source
) noexcept nogil:
    """Copy critic weights from `source` to `target`: only `touched_rows`, if it shares sparse features with θ."""
    cdef Py_ssize_t i
    if workspace.critic.input_kind != POLICY_FEATURES or touched_rows.count == NULL:
        memcpy(target, source, workspace.critic.features.size * sizeof(double))
    else:
        for i in range(touched_rows.count[0]):
            if touched_rows.members[i] < workspace.critic.features.size:
                target[touched_rows.members[i]] = source[touched_rows.members[i]]


cdef inline bint has_fewer_steps(const Workspace* workspace, const Learner* learner, double step_count) noexcept nogil:
    """Return whether a batch of mean-length episodes has fewer than `step_count` steps."""
    return <double>workspace.settings.batch * learner.counters.step_count < step_count * learner.counters.episode_count


cdef inline int end_batch(Workspace* workspace, Learner* learner, bint is_corrupt) noexcept nogil:
    """Apply the batch's gradient, or discard it if `is_corrupt`, and start a new batch. Return OK or DIVERGED."""
    cdef BatchUpdate update = BatchUpdate(workspace, learner, get_touched_rows(workspace, learner), is_corrupt)
    cdef double* frozen_critic = get_array(workspace, learner, FROZEN_CRITIC)
    flush_pending(workspace)
    cdef Py_ssize_t touched_count = count_members(update.touched_rows)
    if learner.counters.has_uncentered_counts:
        update.is_corrupt |= not dispatch_width(finalize_gradient, &update, update.touched_rows.width)
    cdef BatchUpdate effective_update = update
    # Untouched rows have a zero gradient, and a sequential scan is faster.
    if 2 * touched_count > workspace.policy.row_count:
        effective_update.touched_rows = view_row_set(NULL, workspace.policy.row_count, workspace.policy.column_count)
    cdef bint is_updated = dispatch_width(apply_gradient, &effective_update, effective_update.touched_rows.width)
    if workspace.settings.baseline == CRITIC:
        copy_critic(
            workspace, update.touched_rows,
            frozen_critic if is_updated else learner.critic,
            learner.critic if is_updated else frozen_critic,
        )
    if is_updated and workspace.algorithm.on_theta_update != NULL and not (
        workspace.settings.uses_adam and has_fewer_steps(workspace, learner, 0.5 * touched_count)
    ):
        workspace.algorithm.on_theta_update(workspace, learner, update.touched_rows)
    # Keep the row set under Adam, whose momentum keeps updating every row ever visited, and for a batch so large that
    # it would visit the same rows again.
    if not workspace.settings.uses_adam and has_fewer_steps(workspace, learner, workspace.policy.row_count):
        clear_row_set(update.touched_rows)
    learner.counters.batch_episode_count = 0
    learner.counters.update_count += is_updated and not is_sampling_gradients(workspace)
    return OK if is_updated else DIVERGED


cdef inline int count_batch_episode(Workspace* workspace, Learner* learner) noexcept nogil:
    """Count one episode toward the batch, and end the batch if it is full."""
    learner.counters.batch_episode_count += 1
    if learner.counters.batch_episode_count >= workspace.settings.batch:
        return end_batch(workspace, learner, False)
    return OK
