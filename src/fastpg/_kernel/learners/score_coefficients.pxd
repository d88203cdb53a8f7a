"""Setup and completion of a pass, including the score coefficients of the REINFORCE variants.

Baselines and the other options change only each step's score coefficient, so the coefficients are computed before θ is
updated. They overwrite the rewards, and the discounts are set to 0. A pass in either direction then reads them as G.
"""
from libc.math cimport INFINITY, isfinite

from ..policy.critic cimport VALUE_STRIDE, Critic, map_critic_features, predict_values
from ..policy.policy cimport restore_features
from ..rollout.step cimport Step
from ..rollout.step_batch cimport LANES, StepBatch
from ..rollout.trajectory cimport get_step
from ..utils.cancellation cimport poll_cancellation
from ..utils.status cimport DIVERGED, INTERRUPTED, OK
from .backward_pass cimport ReturnIterator, accumulate_return, advance_iterator, reset_iterator
from .learner cimport Episode, Learner
from .settings cimport CRITIC, RUNNING_MEAN, Settings, compute_step_size
from .snapshot cimport commit_or_rollback, is_interruptible, save_snapshot
from .workspace cimport LEARNING_BATCH, Workspace


cdef extern from *:
    double MIN_CUMULATIVE_DISCOUNT "1e-290"  # γ^t is flushed to 0 below this, because subnormal arithmetic is slow


cdef inline bint needs_coefficients(const Settings* settings) noexcept nogil:
    """Return whether a step's coefficient differs from the return that a backward pass accumulates."""
    return settings.is_forward | settings.uses_episode_return | settings.baseline | settings.discount_gradient


cdef inline double store_returns(ReturnIterator iterator, const Settings* settings) noexcept nogil:
    """Overwrite each reward with G_t, or with G_0 for the trajectory estimator, and return the sum of those values."""
    cdef bint keeps_discounts = settings.discount_gradient
    cdef double return_sum = 0
    cdef Py_ssize_t t
    cdef Step* step
    while iterator.remaining_steps:
        step = accumulate_return(&iterator)
        step.reward = iterator.G
        return_sum += iterator.G
        if not keeps_discounts:
            step.discount = 0
    iterator.episode.reward_bound = INFINITY
    if settings.uses_episode_return:
        for t in range(iterator.episode.steps.length):
            get_step(&iterator.episode.steps, t).reward = iterator.G
    return iterator.G * iterator.episode.steps.length if settings.uses_episode_return else return_sum


cdef inline void discount_coefficients(ReturnIterator* iterator) noexcept nogil:
    """Subtract the baseline from each stored coefficient, and multiply the result by γ^t."""
    cdef double gamma_t = 1
    cdef Step* step
    reset_iterator(iterator, True)
    while iterator.remaining_steps:
        step = advance_iterator(iterator)
        step.reward = gamma_t * (step.reward - iterator.baseline)
        gamma_t = gamma_t * step.discount if gamma_t > MIN_CUMULATIVE_DISCOUNT else 0
        step.discount = 0
    iterator.baseline = 0


cdef inline int subtract_values(Workspace* workspace, ReturnIterator* iterator, double* frozen_critic) noexcept nogil:
    """Regress the critic on each step's return, and subtract the predicted value from that return.

    The prediction uses the weights `frozen_critic`, unless that is NULL.
    """
    cdef const Learner* learner = iterator.episode.learner
    cdef const Critic* critic = &workspace.critic
    cdef StepBatch* batch = &workspace.batches[LEARNING_BATCH]
    cdef double values[VALUE_STRIDE * LANES]
    cdef double alpha = compute_step_size(workspace.settings.critic_alpha, learner.counters.update_count)
    cdef ReturnIterator cursor = iterator[0]
    cdef int lane
    while cursor.remaining_steps:
        batch.count = min(cursor.remaining_steps, workspace.capacity)
        for lane in range(batch.count):
            batch.steps[lane] = advance_iterator(&cursor)
            batch.thetas[lane] = frozen_critic
            values[VALUE_STRIDE * lane] = batch.steps[lane].reward
        restore_features(&workspace.policy, batch)
        map_critic_features(critic, &workspace.policy, batch)
        critic.linear.regress(&critic.linear, batch.critic_features, learner.critic, values, batch.count, alpha)
        if frozen_critic != NULL:
            predict_values(critic, batch, batch.thetas, values)
        for lane in range(batch.count):
            batch.steps[lane].reward -= values[VALUE_STRIDE * lane]
        if is_interruptible(workspace, iterator.episode) and poll_cancellation(&workspace.cancellation):
            return INTERRUPTED
    return OK


cdef inline void skip_zero_coefficients(ReturnIterator* iterator) noexcept nogil:
    """Skip the leading steps of the pass whose update is zero. With sparse rewards, that is most steps."""
    if iterator.baseline != 0 or iterator.entropy_coefficient != 0:
        return
    if iterator.episode.reward_bound == 0:
        iterator.remaining_steps = 0
    while iterator.remaining_steps and iterator.step.reward == 0:
        advance_iterator(iterator)


cdef inline void init_coefficients(ReturnIterator* iterator, const Settings* settings) noexcept nogil:
    """Store the returns as the steps' coefficients, and compute the running-mean baseline if it is selected."""
    cdef Episode* episode = iterator.episode
    iterator.baseline_sum = episode.learner.counters.baseline_sum + store_returns(iterator[0], settings)
    reset_iterator(iterator, settings.is_forward)
    if settings.baseline == RUNNING_MEAN:
        iterator.baseline = iterator.baseline_sum / (episode.learner.counters.baseline_count + episode.steps.length)
        episode.status = OK if isfinite(iterator.baseline) else DIVERGED


cdef inline int precompute_coefficients(
    Workspace* workspace, ReturnIterator* iterator, double* frozen_critic
) noexcept nogil:
    """Store each step's coefficient, with the baseline and γ^t applied as `settings` selects. Return a status."""
    cdef const Settings* settings = &workspace.settings
    cdef Episode* episode = iterator.episode
    cdef int status = OK
    init_coefficients(iterator, settings)
    if settings.baseline == CRITIC:
        save_snapshot(workspace, episode, iterator.rollback, episode.learner.critic, 1, True)
        status = OK if episode.status else subtract_values(workspace, iterator, frozen_critic)
    if settings.discount_gradient:
        discount_coefficients(iterator)
        reset_iterator(iterator, settings.is_forward)
    return status


cdef inline void init_iterator(
    ReturnIterator* iterator, Episode* episode, const Settings* settings, double alpha
) noexcept nogil:
    iterator.episode = episode
    iterator.baseline = iterator.baseline_sum = 0
    iterator.step_size = alpha * settings.score_scale
    iterator.entropy_coefficient = alpha * settings.entropy
    reset_iterator(iterator, False)


cdef inline int begin_pass(
    Workspace* workspace, ReturnIterator* iterator, Episode* episode, int lane, double alpha, double* frozen_critic
) noexcept nogil:
    """Initialize `iterator` for a pass over `episode`, with the rollback buffer of `lane`.

    Return INTERRUPTED if the pass was cancelled, and otherwise OK.
    """
    cdef const Settings* settings = &workspace.settings
    iterator.rollback = &workspace.rollbacks[lane]
    init_iterator(iterator, episode, settings, alpha)
    if needs_coefficients(settings):
        return precompute_coefficients(workspace, iterator, frozen_critic)
    return OK


cdef inline void commit_running_mean(const ReturnIterator* iterator) noexcept nogil:
    iterator.episode.learner.counters.baseline_sum = iterator.baseline_sum
    iterator.episode.learner.counters.baseline_count += iterator.episode.steps.length


cdef inline void end_pass(const Workspace* workspace, ReturnIterator* iterator, int status) noexcept nogil:
    """Commit the pass, including its running-mean baseline, or roll it back if `status` or the episode has an error."""
    cdef Episode* episode = iterator.episode
    episode.status = status or episode.status
    commit_or_rollback(episode, iterator.rollback)
    if episode.status == OK and workspace.settings.baseline == RUNNING_MEAN:
        commit_running_mean(iterator)
