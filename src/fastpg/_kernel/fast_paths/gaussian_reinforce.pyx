"""Fast path for a single `Reinforce` run with a Gaussian policy on dense features and up to four outputs.

σ stays in registers, and no call to a generic stage lies between consecutive steps. The sampled episodes are
bit-identical to those of the generic path.
"""
from ..distributions.distribution cimport ActionMap
from ..distributions.normal cimport GaussianScale, compute_gaussian_scale, map_to_action, round_action
from ..envs.environment cimport BUILT_IN
from ..features.feature_map cimport DENSE
from ..learners.backward_pass cimport ReturnIterator, accumulate_return, compute_score_coefficient
from ..learners.score_coefficients cimport skip_zero_coefficients
from ..learners.snapshot cimport is_interruptible
from ..learners.workspace cimport LEARNING_BATCH, REINFORCE, PassArguments, Workspace
from ..linear.dense_backward cimport add_outer_product
from ..linear.dense_forward cimport multiply_row
from ..linear.dense_rows cimport RowProduct
from ..math.elementary cimport evaluate_cubic
from ..policy.policy cimport Policy, map_features, restore_features
from ..rollout.step cimport Step, get_step_field, offset_step
from ..rollout.step_batch cimport LANES, StepBatch
from ..runner.job cimport Job, get_fast_path_address
from ..runner.lanes cimport fail_lanes, get_acting_batch, observe_lanes, record_single_step, should_continue, step_lanes
from ..runner.vector_step cimport get_buffered_noise
from ..simd.f64x4 cimport (
    abs4, f64x4, less, load, load_partial, make_zero_sum, mask_and, movemask, multiply_add, set4, splat, store,
    store_partial, unlikely,
)
from ..simd.width cimport Width, dispatch_exact_width
from ..utils.cancellation cimport poll_cancellation
from ..utils.rows cimport get_lane_row
from ..utils.status cimport BAD_THETA, DIVERGED, INTERRUPTED, OK


cdef enum:
    ALL_ELEMENTS = 0b1111  # the `movemask` of four true elements

cdef extern from *:
    const double MAX_ABS_MEAN "1e300"  # a larger mean counts as invalid
    const double MAX_SERIES_CHANGE "1e-3"  # the largest change in ln σ for which the Taylor series is used


cdef inline f64x4 compute_action_mean(
    double* theta, const double* x, Py_ssize_t feature_count, int action_size
) noexcept nogil:
    cdef f64x4 mean
    multiply_row(
        RowProduct(theta, x, feature_count, feature_count & ~3, <double*>&mean), action_size, action_size, True
    )
    return mean


cdef inline f64x4 compute_mean_from_state(const double* theta, const double* values, int count) noexcept nogil:
    """Return the mean of a scalar action from `count` ≤ 4 `values` that are `LANES` apart.

    The summation order is that of `compute_action_mean`, but the latency is lower.
    """
    cdef f64x4 terms[4]
    cdef int i
    for i in range(4):
        terms[i] = splat(values[i * LANES]) * theta[i] if i < count else make_zero_sum()
    return (terms[0] + terms[1]) + (terms[2] + terms[3])


cdef inline f64x4 gather_strided(const double* values, int count) noexcept nogil:
    """Gather `count` ≤ 4 `values` that are `LANES` apart, and pad with zeros."""
    return set4(
        values[0], values[LANES] if count > 1 else 0, values[2 * LANES] if count > 2 else 0,
        values[3 * LANES] if count > 3 else 0,
    )


cdef inline int run_gaussian_steps(Job* job, int action_size, int state_size) noexcept nogil:
    """Step the single active lane, and return a status.

    If `state_size` is not 0, the features are the first `state_size` fields of a built-in environment's state.
    """
    cdef const Policy* policy = &job.workspace.policy
    cdef StepBatch* batch = get_acting_batch(job)
    cdef double* theta = batch.thetas[0]
    cdef GaussianScale scale = compute_gaussian_scale(
        load_partial(theta + policy.distribution.extra_row_offset, action_size)
    )
    cdef ActionMap action_map = policy.distribution.action_map[0]
    cdef f64x4 sample, action, noise
    cdef unsigned valid_bits
    cdef int status = OK
    cdef Step* step
    while status == OK and should_continue(job):
        step = batch.steps[0]
        noise = gather_strided(get_buffered_noise(job, policy.distribution.make_noise), action_size)
        if state_size:
            store(get_step_field(step, sizeof(Step)), gather_strided(job.envs.states, state_size))
            sample = compute_mean_from_state(theta, job.envs.states, state_size)
        else:
            status = observe_lanes(job, batch.steps, 1)
            if unlikely(status != OK):
                break
            map_features(policy, batch)
            sample = compute_action_mean(theta, get_lane_row(batch.features, 0), policy.features.size, action_size)
        valid_bits = movemask(mask_and(less(abs4(sample), splat(MAX_ABS_MEAN)), scale.is_valid))
        if unlikely(~valid_bits & ((1 << action_size) - 1)):
            fail_lanes(job, 1, BAD_THETA)
            break
        sample = multiply_add(noise, scale.std, sample)
        store(get_step_field(step, job.workspace.layout.sample), sample)
        action = map_to_action(
            sample, load(action_map.center), load(action_map.scale), load(action_map.low), load(action_map.high)
        )
        if unlikely(action_map.rounding_offsets != NULL):
            action = round_action(action, load(action_map.rounding_offsets))
        if state_size:
            job.envs.terminated = 1 & movemask(job.envs.environments[0].dynamics(
                <f64x4*>job.envs.states, LANES // 4, action, <f64x4*>&job.envs.rewards[0]
            ))
        else:
            store(job.workspace.actions, action)
            status = step_lanes(job)
        record_single_step(job, step)
        batch.steps[0] = offset_step(step, job.stride)
        job.step_count += 1
    return status


cdef inline unsigned run_for_action_width(void* job, Width width) noexcept nogil:
    return run_gaussian_steps(<Job*>job, width.count, 0) if width.is_small and width.vector_count == 1 else 0


cdef inline unsigned run_for_state_width(void* job, Width width) noexcept nogil:
    return run_gaussian_steps(<Job*>job, 1, width.count) if width.is_small and width.vector_count == 1 else 0


cdef int run_gaussian_episode(Job* job) noexcept nogil:
    cdef const Policy* policy = &job.workspace.policy
    get_acting_batch(job).count = 1
    if job.envs.environments[0].kind == BUILT_IN and policy.features.compute == NULL and policy.features.size <= 4:
        return <int>dispatch_exact_width(run_for_state_width, job, policy.features.size)
    return <int>dispatch_exact_width(run_for_action_width, job, policy.column_count)


cdef inline bint update_from_batch(
    PassArguments arguments, double* theta, Py_ssize_t feature_count, int action_size
) noexcept nogil:
    """Update θ and ln σ from each step of the learning batch, and return whether σ is still in range.

    After a small change in ln σ, 1/σ is multiplied by the Taylor series of exp(−change) instead of being recomputed.
    """
    cdef const StepBatch* batch = &arguments.workspace.batches[LEARNING_BATCH]
    cdef double* log_std_row = (
        arguments.iterator.episode.learner.theta + arguments.workspace.policy.distribution.extra_row_offset
    )
    cdef f64x4 log_std = load_partial(log_std_row, action_size)
    cdef f64x4 inverse_std = compute_gaussian_scale(log_std).inverse_std
    cdef f64x4 sample, z, log_std_change, mean_gradient
    cdef f64x4 is_output = less(set4(0, 1, 2, 3), splat(action_size))
    cdef const double* x
    cdef const Step* step
    cdef double coefficient
    cdef int lane
    for lane in range(batch.count):
        step = accumulate_return(arguments.iterator)
        x = get_lane_row(batch.features, lane)
        coefficient = compute_score_coefficient(arguments.iterator)
        sample = load(get_step_field(step, arguments.workspace.layout.sample))
        z = (sample - compute_action_mean(theta, x, feature_count, action_size)) * inverse_std
        mean_gradient = z * (inverse_std * coefficient)
        log_std_change = multiply_add(z * coefficient, z, splat(arguments.iterator.entropy_coefficient - coefficient))
        add_outer_product(
            RowProduct(theta, x, feature_count, feature_count & ~3, <double*>&mean_gradient), action_size, action_size,
            True,
        )
        log_std = log_std + log_std_change
        if unlikely(movemask(mask_and(is_output, less(splat(MAX_SERIES_CHANGE), abs4(log_std_change))))):
            inverse_std = compute_gaussian_scale(log_std).inverse_std
            if movemask(compute_gaussian_scale(mask_and(is_output, log_std)).is_valid) != ALL_ELEMENTS:
                return False
        else:
            inverse_std = multiply_add(
                inverse_std * log_std_change, evaluate_cubic(log_std_change, -1, 0.5, -1.0 / 6, 1.0 / 24), inverse_std
            )
    store_partial(log_std_row, log_std, action_size)
    return True


cdef inline unsigned update_for_action_width(void* operands, Width width) noexcept nogil:
    cdef PassArguments arguments = (<PassArguments*>operands)[0]
    cdef Py_ssize_t feature_count = arguments.workspace.policy.features.size
    cdef double* theta = arguments.iterator.episode.learner.theta
    cdef f64x4 weights
    if not width.is_small or width.vector_count > 1:
        return False
    if width.count > 1 or feature_count > 4:
        return update_from_batch(arguments, theta, feature_count, width.count)
    weights = load_partial(theta, feature_count)  # a copy that stays in a register
    cdef bint is_in_range = update_from_batch(arguments, <double*>&weights, 4, 1)
    store_partial(theta, weights, feature_count)
    return is_in_range


cdef int apply_episode_gradients(Workspace* workspace, ReturnIterator* iterators, int count) noexcept nogil:
    cdef StepBatch* batch = &workspace.batches[LEARNING_BATCH]
    cdef int lane
    skip_zero_coefficients(iterators)
    cdef ReturnIterator iterator = iterators[0]
    cdef PassArguments arguments = PassArguments(workspace, &iterator)
    while iterator.remaining_steps and iterator.episode.status == OK:
        batch.count = min(iterator.remaining_steps, workspace.capacity)
        for lane in range(batch.count):
            batch.steps[lane] = offset_step(iterator.step, lane * iterator.stride)
        restore_features(&workspace.policy, batch)
        if not dispatch_exact_width(update_for_action_width, &arguments, workspace.policy.column_count):
            iterator.episode.status = DIVERGED
        if is_interruptible(workspace, iterator.episode) and poll_cancellation(&workspace.cancellation):
            return INTERRUPTED
    return OK


cdef int install_fast_path(Job* job) noexcept nogil:
    cdef const Policy* policy = &job.workspace.policy
    if job.workspace.algorithm.kind != REINFORCE or job.in_sweep or not job.workspace.learners.learning:
        return False
    if not policy.distribution.extra_row_count or policy.features.kind != DENSE or policy.column_count > 4:
        return False
    job.run_steps = run_gaussian_episode
    job.workspace.algorithm.apply_gradients = apply_episode_gradients
    return True


vtable_address = get_fast_path_address(install_fast_path)
