"""Backward-pass steps of `Reinforce` and `BatchReinforce` for a tabular policy."""

from ..distributions.softmax cimport (
    compute_entropy_gradient, compute_mean_logit, compute_softmax_score, make_one_hot, mask_logits,
)
from ..learners.backward_pass cimport ReturnIterator, accumulate_return, advance_iterator, compute_score_coefficient
from ..learners.batch_update cimport GRADIENT, VISIT_COUNTS, get_touched_rows
from ..learners.learner cimport Learner
from ..learners.workspace cimport Workspace, get_array
from ..rollout.step cimport Step
from ..simd.f64x4 cimport f64x4, multiply_add, prefetch, splat, unlikely
from ..simd.width cimport Width, load_row_vector, store_row_vector
from ..utils.row_set cimport RowSet, insert_row
from ..utils.status cimport BAD_THETA, OK
from .table_cache cimport get_cached_probabilities, get_state_mask, is_row_stale, refresh_row_noinline


cdef enum:
    PREFETCH_STEPS = 16  # how many records ahead of a backward pass to prefetch


ctypedef struct ActionCounts:
    # The sums of one batch.
    double* gradient
    double* visits  # NULL without an entropy term
    RowSet touched_rows


cdef inline void update_theta_row(
    f64x4* new_logits, const Learner* learner, const Step* step, const ReturnIterator* iterator, Width width
) noexcept nogil:
    """Add score_coefficient·∇ln π + entropy_coefficient·∇H to the row of θ for `step`.

    `new_logits` receives the updated row with the state's mask applied. Without an entropy term, only the final
    multiply-add depends on π, which shortens the dependency chain between consecutive steps.
    """
    cdef Py_ssize_t index = step.index
    cdef const f64x4* probabilities = get_cached_probabilities(learner, index, width)
    cdef double* theta = learner.theta + index * width.count
    cdef double coefficient = compute_score_coefficient(iterator)
    cdef f64x4 mean_logit = (
        compute_mean_logit(theta, probabilities, width) if unlikely(iterator.entropy_coefficient != 0) else splat(0)
    )
    cdef f64x4 logits
    cdef int action = step.action
    cdef int v
    for v in range(width.vector_count):
        logits = load_row_vector(theta, v, width)
        if unlikely(iterator.entropy_coefficient != 0):
            logits = multiply_add(
                compute_entropy_gradient(probabilities[v], logits, mean_logit), splat(iterator.entropy_coefficient),
                logits,
            )
        logits = logits + make_one_hot(action, v, coefficient)
        store_row_vector(theta, v, multiply_add(splat(-coefficient), probabilities[v], logits), width)
        new_logits[v] = multiply_add(
            splat(-coefficient), probabilities[v], mask_logits(logits, get_state_mask(learner, index), v, width)
        )


cdef inline ActionCounts get_action_counts(const Workspace* workspace, const Learner* learner) noexcept nogil:
    return ActionCounts(
        get_array(workspace, learner, GRADIENT), get_array(workspace, learner, VISIT_COUNTS),
        get_touched_rows(workspace, learner),
    )


cdef inline void accumulate_coefficients(ActionCounts counts, ReturnIterator iterator) noexcept nogil:
    """Add each step's score coefficient to the batch gradient at the step's state and action.

    The −π terms of the scores are subtracted at the end of the batch, once per state. The caller must therefore set
    `has_uncentered_counts`.
    """
    cdef ReturnIterator visit_iterator = iterator
    cdef Py_ssize_t index
    cdef const Step* step
    while iterator.remaining_steps:
        step = accumulate_return(&iterator)
        index = step.index
        prefetch(step - PREFETCH_STEPS)
        counts.gradient[index * counts.touched_rows.width + step.action] += compute_score_coefficient(&iterator)
        insert_row(counts.touched_rows, index)
    while counts.visits != NULL and visit_iterator.remaining_steps:
        index = advance_iterator(&visit_iterator).index
        counts.visits[index] += 1


cdef inline int accumulate_masked_gradients(
    const Workspace* workspace, ReturnIterator iterator, Width width
) noexcept nogil:
    """Add each step's full gradient to the batch gradient, using the cached π, which includes the masks."""
    cdef Learner learner = iterator.episode.learner[0]
    cdef double* gradient = get_array(workspace, &learner, GRADIENT)
    cdef RowSet touched_rows = get_touched_rows(workspace, &learner)
    cdef const f64x4* probabilities
    cdef const Step* step
    cdef Py_ssize_t index, offset
    cdef f64x4 total, coefficient, mean_logit
    cdef int v, action
    while iterator.remaining_steps:
        step = accumulate_return(&iterator)
        index = step.index
        action = step.action
        coefficient = splat(compute_score_coefficient(&iterator))
        if is_row_stale(&learner, index, width) and not refresh_row_noinline(iterator.episode.learner, index, width):
            return BAD_THETA
        probabilities = get_cached_probabilities(&learner, index, width)
        offset = index * width.count
        mean_logit = (
            compute_mean_logit(learner.theta + offset, probabilities, width) if iterator.entropy_coefficient != 0
            else splat(0)
        )
        for v in range(width.vector_count):
            total = multiply_add(
                compute_softmax_score(probabilities[v], action, v), coefficient,
                load_row_vector(gradient + offset, v, width),
            )
            if iterator.entropy_coefficient != 0:
                total += compute_entropy_gradient(
                    probabilities[v], load_row_vector(learner.theta + offset, v, width), mean_logit
                ) * iterator.entropy_coefficient
            store_row_vector(gradient + offset, v, total, width)
        insert_row(touched_rows, index)
    return OK
