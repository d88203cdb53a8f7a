# One update of PPO, from a full rollout to new parameters. `reference/ppo.py` is the same in NumPy.
from libc.math cimport INFINITY, fabs, hypot, isfinite, sqrt
from libc.string cimport memset

from fastpg._kernel.estimation.advantages cimport (
    Moments, Targets, compute_advantages, compute_moments, has_only_survival_rewards, limit_truncated_values,
    prepare_rewards, standardize_advantages,
)
from fastpg._kernel.estimation.normalization cimport compute_initial_fraction
from fastpg._kernel.estimation.schedule cimport compute_warm_up_factor
from fastpg._kernel.estimation.state cimport EstimationState
from fastpg._kernel.learners.budget cimport Budget, get_remaining_fraction
from fastpg._kernel.learners.learner cimport Counters
from fastpg._kernel.math.random cimport seed_stream
from fastpg._kernel.ppo.state cimport Statistics
from fastpg._kernel.ppo.step_schedule cimport adapt_step_size_factor, compute_rollout_steps
from fastpg._kernel.rollout.buffer cimport clear_rollout
from fastpg._kernel.utils.arena cimport reset_arena
from fastpg._kernel.utils.background cimport (
    BackgroundThread, release_thread, reserve_thread, submit_task, wait_for_task,
)
from fastpg._kernel.utils.status cimport DIVERGED, INTERRUPTED, NO_MEMORY, OK


# Update k uses the random stream with this index plus k, far from the indices that episodes and calls use.
cdef uint64_t FIRST_UPDATE_STREAM = 1ULL << 63
# With fewer samples over all epochs, starting a thread for the critic costs more than it saves.
cdef double MIN_THREADED_SAMPLES = 1000


ctypedef struct Learner:
    Config config
    Rollout* rollout
    Budget* budget
    Statistics* statistics
    Counters* counters
    NetworkState policy
    NetworkState critic
    ActionLayout layout
    int32_t* column_slots  # zeros, one for each column of the widest sparse table
    Arena arena
    bint uses_threads
    char padding[128]  # keeps `thread`, which the idle thread polls, on a separate cache line
    BackgroundThread thread


ctypedef struct Update:
    Statistics statistics
    double remaining_fraction  # of the budget
    double advantage_std  # after standardization
    bint is_first
    double rate  # of the moving averages
    Inputs observations
    Inputs features
    Targets targets
    Fit policy
    char padding[128]  # prevents false sharing between the two threads
    Fit critic
    BackgroundThread* thread  # NULL unless one is reserved for the critic's epochs
    uint64_t stream[4]


cdef void init_fit(Fit* fit, Learner* learner, const Update* update, Cancellation* cancellation) noexcept nogil:
    fit.rollout = learner.rollout
    fit.config = &learner.config
    fit.targets = <float*>allocate_array(&learner.arena, learner.rollout.count, sizeof(float))
    fit.order = <int32_t*>allocate_array(&learner.arena, learner.rollout.count, sizeof(int32_t))
    fit.chunk_size = CHUNK_SIZE
    fit.optimizer_steps = update.statistics.optimizer_steps
    fit.cancellation = cancellation
    memcpy(fit.stream, update.stream, sizeof(fit.stream))


cdef void allocate_policy_fit(Fit* fit, Learner* learner, const Inputs* inputs) noexcept nogil:
    cdef const Rollout* rollout = learner.rollout
    cdef Arena* arena = &learner.arena
    cdef Py_ssize_t max_rows = 1
    cdef Py_ssize_t i
    if rollout.has_candidates:
        fit.chunk_size = CANDIDATE_CHUNK_SIZE
        for i in range(rollout.count):
            max_rows = max(max_rows, (<Transition*>rollout.transitions.data)[i].policy_row_count)
        fit.candidate_logits = allocate_matrix(arena, max_rows, fit.chunk_size)
    fit.layout = learner.layout
    fit.chunk.output_scales = <OutputScale*>allocate_array(arena, fit.layout.mean_count, sizeof(OutputScale))
    fit.chunk.actions = allocate_matrix(arena, rollout.action_size, fit.chunk_size)
    cdef Py_ssize_t scratch_rows = max(max_rows, learner.policy.output_count) + 2 * rollout.action_size
    fit.chunk.scratch = allocate_matrix(arena, scratch_rows, VECTOR_WIDTH)
    allocate_network(&fit.network, &learner.policy, inputs, fit.layout.mean_count, fit.chunk_size * max_rows, arena)


cdef bint prepare_update(Update* update, Learner* learner, Cancellation* cancellation) noexcept nogil:
    """Normalize the inputs, and load a working copy of each network. Return false if allocation fails."""
    cdef const Rollout* rollout = learner.rollout
    cdef Arena* arena = &learner.arena
    cdef int32_t* active_indices = learner.column_slots
    cdef Inputs* critic_inputs = &update.observations
    cdef Inputs* policy_inputs = critic_inputs if rollout.shares_inputs else &update.features
    cdef const EstimationConfig* config = &learner.config.estimation
    cdef const Transition* transitions = <Transition*>rollout.transitions.data
    cdef Py_ssize_t lane_count = rollout.latest_rows.size // sizeof(int64_t)
    cdef NormalizationStep step = NormalizationStep(
        config=config,
        initial_fraction=compute_initial_fraction(transitions, rollout.count, lane_count, config),
        update_count=update.statistics.estimation.update_count,
    )
    if not prepare_inputs(critic_inputs, &rollout.observations, &learner.critic.layers, step, active_indices, arena):
        return False
    if not rollout.shares_inputs:
        if not prepare_inputs(policy_inputs, &rollout.features, &learner.policy.layers, step, active_indices, arena):
            return False
    init_fit(&update.policy, learner, update, cancellation)
    init_fit(&update.critic, learner, update, cancellation)
    allocate_policy_fit(&update.policy, learner, policy_inputs)
    allocate_network(&update.critic.network, &learner.critic, critic_inputs, 0, CHUNK_SIZE, arena)
    update.targets = Targets(
        transitions=transitions,
        count=rollout.count,
        outlier_limit=0,
        divergence_limit=0,
        row_count=rollout.observations.row_count,
        weights=<double*>allocate_array(arena, rollout.count, sizeof(double)),
        squared_lengths=<double*>allocate_array(arena, rollout.observations.row_count, sizeof(double)),
        rewards=<double*>allocate_array(arena, rollout.count, sizeof(double)),
        discounts=<double*>allocate_array(arena, rollout.count, sizeof(double)),
        advantages=<double*>allocate_array(arena, rollout.count, sizeof(double)),
        returns=<double*>allocate_array(arena, rollout.count, sizeof(double)),
        values=<double*>allocate_array(arena, rollout.observations.row_count, sizeof(double)),
        carried=<double*>allocate_array(arena, rollout.observations.row_count, sizeof(double)),
    )
    if arena.has_failed:
        return False
    cdef const Statistics* statistics = &update.statistics
    cdef double max_growth = INFINITY if update.is_first else config.input_fence
    update.policy.weights = update.critic.weights = update.targets.weights
    load_network(&update.policy.network, &learner.policy, 0, 1, max_growth)
    load_network(&update.critic.network, &learner.critic, statistics.value_mean, statistics.value_std, max_growth)
    return True


cdef bint compute_values(Update* update, Cancellation* cancellation) noexcept nogil:
    """Evaluate the critic on every observation. Return false if cancelled."""
    cdef Network* network = &update.critic.network
    cdef Py_ssize_t row_count = update.observations.table.row_count
    cdef Py_ssize_t first, i
    cdef double mean = update.statistics.value_mean
    cdef double std = update.statistics.value_std
    for first from 0 <= first < row_count by CHUNK_SIZE:
        if first % (CHUNK_SIZE * CHUNKS_BETWEEN_POLLS) == 0 and poll_cancellation(cancellation):
            return False
        network.row_count = min(CHUNK_SIZE, row_count - first)
        for i in range(network.row_count):
            network.rows[i] = first + i
        run_forward(network)
        for i in range(network.row_count):
            update.targets.values[first + i] = mean + std * network.outputs.data[i]
            update.targets.squared_lengths[first + i] = compute_squared_length(&update.observations, first + i)
    return True


cdef void renormalize_critic(Update* update, const Learner* learner) noexcept nogil:
    """Update the mean and standard deviation that normalize the critic's targets, preserving its predictions."""
    cdef Statistics* statistics = &update.statistics
    cdef Moments returns = compute_moments(update.targets.returns, update.targets.weights, update.targets.count)
    cdef double shift = returns.mean - statistics.value_mean
    cdef double rate = update.rate
    # The variance of the mixture is (1 − rate)·(std² + rate·shift²) + rate·returns.std².
    cdef double std = hypot(sqrt(1 - rate) * hypot(statistics.value_std, sqrt(rate) * shift), sqrt(rate) * returns.std)
    statistics.value_mean += rate * shift
    if std != 0:
        statistics.value_std = max(std, 1e-9 * fabs(statistics.value_mean), 1e-290)
    transfer_theta(&update.critic.network, &learner.critic, statistics.value_mean, statistics.value_std, False)
    if update.is_first:  # an untrained critic starts by predicting the mean
        fill_zeros(update.critic.network.tensors[update.critic.network.layer_count].value)


cdef bint compute_targets(Update* update, const Learner* learner) noexcept nogil:
    """Compute the policy's advantages and the critic's normalized returns. Return false if they are not finite."""
    cdef Statistics* statistics = &update.statistics
    cdef Targets* targets = &update.targets
    cdef Py_ssize_t i
    cdef const EstimationConfig* config = &learner.config.estimation
    cdef EstimationState* state = &statistics.estimation
    prepare_rewards(targets, config, update.remaining_fraction, state)
    if config.gamma < 0 and state.has_terminated:
        limit_truncated_values(targets, state.value_offset)
    compute_advantages(targets, config, state.lam, state.value_offset)
    renormalize_critic(update, learner)
    update.advantage_std = standardize_advantages(targets, config, state)
    cdef double inverse_std = 1 / statistics.value_std
    for i in range(targets.count):
        update.policy.targets[i] = targets.advantages[i]
        if targets.weights[i]:  # an outlier's return may not fit in float32
            update.critic.targets[i] = (targets.returns[i] - statistics.value_mean) * inverse_std
    return isfinite(update.advantage_std + statistics.value_mean + statistics.value_std)


cdef bint is_stop_requested(Cancellation* cancellation) noexcept nogil:
    return (<volatile const unsigned char*>cancellation.stop_flag)[0]


cdef bint train_networks(Update* update, const Learner* learner) noexcept nogil:
    """Run the epochs of both networks. Return false if they are cancelled."""
    cdef const Config* config = &learner.config
    cdef Fit* policy = &update.policy
    cdef Fit* critic = &update.critic
    policy.add_gradient = add_policy_gradient
    cdef double remaining_fraction = update.remaining_fraction
    cdef bint is_pretrained = learner.budget.prior_steps > 0
    cdef double warm_up = compute_warm_up_factor(&config.estimation, &update.statistics.estimation, is_pretrained)
    # With equal advantages, the optimizer would scale the entropy bonus up to a full step.
    cdef double step_size = config.alpha * remaining_fraction * warm_up if update.advantage_std > 0 else 0
    # Unless the step size anneals to 0, following only the critic's errors would end training on a random step.
    if learner.budget.is_set * learner.budget.training_fraction < 1 and has_only_survival_rewards(&update.targets):
        step_size = 0
    policy.step_size = step_size * update.statistics.step_size_factor
    policy.log_std_step_size = step_size * config.log_std_alpha_ratio
    # The second moments must retain a rare reward's gradient, or the other rollouts' gradients would be scaled up.
    policy.second_moment_weight = max(update.advantage_std, config.min_second_moment_weight)
    policy.chunk.clip = config.clip
    policy.chunk.tail_slope = 1 / config.tail_advantage
    policy.chunk.entropy_coefficient = config.entropy * power(remaining_fraction, config.entropy_power)
    policy.chunk.barrier_coefficient = config.barrier * remaining_fraction * remaining_fraction
    if policy.layout.mean_count:
        update.statistics.noise_cost += config.estimation.normalization_rate * (
            measure_noise_cost(policy) - update.statistics.noise_cost
        )
        compute_output_scales(policy, remaining_fraction, update.statistics.noise_cost)
    critic.add_gradient = add_critic_gradient
    critic.step_size = config.critic_alpha * max(remaining_fraction, 1 - warm_up)
    critic.second_moment_weight = 1

    cdef BackgroundThread* thread = update.thread
    cdef unsigned char stop_flag = False
    cdef Cancellation thread_cancellation = Cancellation(is_stop_requested, INFINITY, 0, False, &stop_flag)
    if thread != NULL:
        update.thread = NULL
        critic.cancellation = &thread_cancellation
        submit_task(thread, run_epochs, critic)
    run_epochs(policy)
    if thread != NULL:
        (<volatile unsigned char*>&stop_flag)[0] = policy.was_cancelled
        wait_for_task(thread)
    elif not policy.was_cancelled:
        run_epochs(critic)
    return not (policy.was_cancelled or critic.was_cancelled)


cdef void commit_update(Update* update, Learner* learner) noexcept nogil:
    cdef Statistics* statistics = &update.statistics
    statistics.optimizer_steps = update.policy.optimizer_steps
    statistics.estimation.update_count += 1
    statistics.entropy = update.policy.chunk.entropy
    statistics.step_size = max(update.policy.chunk.divergence, 0)
    statistics.step_size_factor = adapt_step_size_factor(
        statistics.step_size_factor, statistics.step_size, learner.config.divergence_limit * update.remaining_fraction
    )
    limit_stds(&update.policy)
    store_network(&update.policy.network, &learner.policy, 0, 1)
    store_network(&update.critic.network, &learner.critic, statistics.value_mean, statistics.value_std)
    learner.statistics[0] = statistics[0]
    learner.counters.update_count += 1


cdef int compute_update(Update* update, Learner* learner, Cancellation* cancellation) noexcept nogil:
    """Train the working copies, and return a status."""
    if not prepare_update(update, learner, cancellation):
        return NO_MEMORY
    if not compute_values(update, cancellation):
        return INTERRUPTED
    if not compute_targets(update, learner):
        return DIVERGED
    if not train_networks(update, learner):
        return INTERRUPTED
    return OK if is_network_finite(&update.policy.network) and is_network_finite(&update.critic.network) else DIVERGED


cdef int run_update(void* argument, Cancellation* cancellation) noexcept nogil:
    """Learn from the rollout and clear it. If the result is not finite, only the rollout and the budget change."""
    cdef Learner* learner = <Learner*>argument
    cdef Rollout* rollout = learner.rollout
    cdef Update update
    memset(&update, 0, sizeof(Update))
    reset_arena(&learner.arena)
    update.statistics = learner.statistics[0]
    update.remaining_fraction = get_remaining_fraction(learner.budget)
    update.is_first = update.statistics.optimizer_steps == 0
    update.rate = 1 if update.is_first else learner.config.estimation.normalization_rate
    seed_stream(Stream(&update.stream[0], 1), learner.counters.key, FIRST_UPDATE_STREAM + learner.counters.update_count)
    if learner.uses_threads and <double>rollout.count * learner.config.epochs >= MIN_THREADED_SAMPLES:
        update.thread = &learner.thread if reserve_thread(&learner.thread) else NULL

    cdef int status = compute_update(&update, learner, cancellation)
    if update.thread != NULL:  # the update ended before its epochs started
        release_thread(update.thread)
    if status == OK:
        commit_update(&update, learner)
    if status == OK or status == DIVERGED:
        learner.budget.step_count += rollout.count
        learner.budget.episode_count = learner.counters.episode_count
        clear_rollout(rollout)
        rollout.target_count = compute_rollout_steps(&learner.config, learner.budget)
    return status
