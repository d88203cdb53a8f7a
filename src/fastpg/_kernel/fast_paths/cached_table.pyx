"""Fast path that samples a tabular policy's actions from cached probabilities, with no softmax per step.

It applies to evaluation and to algorithms that learn from complete episodes, provided that any mask is a function of
the observation. On a tabular environment it also allocates the cache for `table_actor_critic`.
"""
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc

from ..distributions.distribution cimport is_discrete
from ..envs.alias cimport scale_draws
from ..envs.environment cimport TABLE, get_env_stream
from ..envs.outcomes cimport (
    Table, get_observation_index, get_table, observe_table_state, sample_next_state, scale_table_draw,
)
from ..features.feature_map cimport INDEX
from ..learners.learner cimport Learner
from ..learners.workspace cimport Learners
from ..math.random cimport Stream, copy_stream, next_u64x4, to_uniforms
from ..policy.policy cimport Policy
from ..rollout.step cimport Step, offset_step, set_reward
from ..rollout.step_batch cimport LANES, StepBatch, make_lane_set
from ..runner.job cimport Job, get_fast_path_address
from ..runner.lanes cimport fail_lanes, get_acting_batch, get_policy_stream, observe_lanes, should_continue
from ..runner.vector_step cimport draw_uniforms, step_and_record
from ..simd.f64x4 cimport CACHE_LINE_SIZE, align_to_cache_line, optimization_barrier, prefetch, splat, store, u64x4
from ..simd.width cimport Width, dispatch_vector_count
from ..utils.status cimport BAD_THETA, NO_MEMORY, OK
from .table_cache cimport get_cached_cdf, is_row_stale, refresh_row_noinline, sample_from_cdf
from .table_episode cimport TableEpisode, is_simple_table, run_table_episode, simplify_table
from .table_lookup cimport assign_cache, compute_cache_size, look_up_cached_probabilities, refresh_updated_rows


ctypedef int (*StepLoopFunction)(Job*) noexcept nogil


cdef inline unsigned run_single_lane(Job* job, Table table, Width width) noexcept nogil:
    cdef Learner learner = job.learners[0][0]
    cdef uint64_t stream_states[8]
    cdef TableEpisode episode = TableEpisode(
        Stream(&stream_states[0], 1), Stream(&stream_states[4], 1), job.envs.table_states[0],
        get_acting_batch(job).steps[0], job.stride, job.stop_step - job.step_count, job.workspace.settings.gamma,
        job.total_rewards[0], True,
    )
    copy_stream(episode.policy_stream, get_policy_stream(job, 0))
    copy_stream(episode.env_stream, get_env_stream(&job.envs, 0))
    if not run_table_episode(&episode, &table, &learner, job.learners[0], width):
        fail_lanes(job, 1, BAD_THETA)
    copy_stream(get_policy_stream(job, 0), episode.policy_stream)
    copy_stream(get_env_stream(&job.envs, 0), episode.env_stream)
    job.envs.table_states[0] = episode.state
    job.envs.terminated = episode.state < 0
    job.total_rewards[0] = episode.total_reward
    get_acting_batch(job).steps[0] = episode.step
    job.step_count = job.stop_step - episode.remaining_steps
    return 0


cdef inline unsigned run_simple_single_lane_for_width(void* job, Width width) noexcept nogil:
    return run_single_lane(<Job*>job, simplify_table(get_table(&(<Job*>job).envs, 0)), width)


cdef inline unsigned run_general_single_lane_for_width(void* job, Width width) noexcept nogil:
    return run_single_lane(<Job*>job, get_table(&(<Job*>job).envs, 0)[0], width)


cdef inline void draw_lane_variates(
    Job* job, double* uniforms, uint64_t* words, const Table* shared_table
) noexcept nogil:
    """Draw a uniform variate for each lane's policy and a random word for each lane's environment.

    If all lanes have the same `shared_table`, the words are also scaled for its alias table, or are not drawn if it is
    deterministic.
    """
    cdef u64x4 lane_words
    cdef int lane_count = job.envs.count
    cdef int lane
    for lane in range(0, lane_count, 4):
        store(uniforms + lane, to_uniforms(next_u64x4(get_policy_stream(job, lane))))
        if shared_table == NULL or shared_table.outcome_count > 1:
            lane_words = next_u64x4(get_env_stream(&job.envs, lane))
            if shared_table != NULL:
                lane_words = scale_draws(lane_words, shared_table.outcome_count, shared_table.alias_mask)
            (<u64x4*>(words + lane))[0] = lane_words


cdef inline Py_ssize_t sample_lane_action(
    Job* job, int lane, const Learner* learner, Py_ssize_t index, double uniform, Width width
) noexcept nogil:
    if is_row_stale(learner, index, width) and not refresh_row_noinline(job.learners[lane], index, width):
        fail_lanes(job, 1U << lane, BAD_THETA)
        return 0  # a placeholder, so that the failed lane completes this vector step
    return sample_from_cdf(get_cached_cdf(learner, index, width), splat(uniform), width)


cdef inline void run_table_lanes(
    Job* job, const Table* shared_table, bint has_single_learner, Width width
) noexcept nogil:
    """Step all lanes on tabular environments. `shared_table` is NULL if the lanes may have different tables.

    Actions and transitions are sampled in two short loops, which lets the CPU overlap more lanes than one long loop.
    """
    cdef Learner first_learner = job.runs[0].learner
    cdef const Learner* learner
    cdef const Table* table
    cdef double uniforms[LANES]
    cdef uint64_t words[LANES]
    cdef Py_ssize_t outcome_rows[LANES]
    cdef Py_ssize_t lane_count = job.envs.count
    cdef Py_ssize_t offset = 0
    cdef Py_ssize_t lane, state, action
    cdef double gamma = job.workspace.settings.gamma
    cdef double reward
    cdef unsigned terminated_lanes = 0
    cdef Step* step
    while should_continue(job):
        draw_lane_variates(job, uniforms, words, shared_table)
        for lane in range(lane_count):
            table = get_table(&job.envs, lane) if shared_table == NULL else shared_table
            learner = &first_learner if has_single_learner else job.learners[lane]
            state = job.envs.table_states[lane]
            action = sample_lane_action(job, lane, learner, get_observation_index(table, state), uniforms[lane], width)
            step = offset_step(get_acting_batch(job).steps[lane], offset)
            prefetch(step + 4)  # the hardware prefetcher cannot track this many trajectories
            observe_table_state(table, state, step)
            step.action = action
            outcome_rows[lane] = state * width.count + action
        for lane in reversed(range(lane_count)):
            table = get_table(&job.envs, lane) if shared_table == NULL else shared_table
            step = offset_step(get_acting_batch(job).steps[lane], offset)
            state = job.envs.table_states[lane] = sample_next_state(
                table, outcome_rows[lane], step.action,
                scale_table_draw(table, words[lane]) if shared_table == NULL else words[lane],
                get_env_stream(&job.envs, lane), &reward, False,
            )
            set_reward(step, reward, gamma)
            job.total_rewards[lane] += reward
            terminated_lanes = 2 * terminated_lanes + (state < 0)
        job.step_count += 1
        job.envs.terminated = terminated_lanes
        offset += job.stride
    for lane in range(0, lane_count, 4):  # advance the record pointers, four at a time
        (<u64x4*>(get_acting_batch(job).steps + lane))[0] += <uint64_t>offset


cdef inline void run_shared_table_lanes(Job* job, const Table* table, Width width) noexcept nogil:
    if job.run_count == 1:
        run_table_lanes(job, table, True, width)
    else:
        run_table_lanes(job, table, False, width)


cdef inline unsigned run_simple_table_for_width(void* operands, Width width) noexcept nogil:
    cdef Job* job = <Job*>operands
    cdef Table table = simplify_table(get_table(&job.envs, 0))
    if table.outcome_count > 1:
        run_shared_table_lanes(job, &table, width)
    else:
        table.outcome_count = 1  # a literal, so that the compiler removes the sampling of outcomes
        run_shared_table_lanes(job, &table, width)
    return 0


cdef inline unsigned run_general_tables_for_width(void* job, Width width) noexcept nogil:
    run_table_lanes(<Job*>job, NULL, False, width)
    return 0


cdef inline unsigned run_model_for_width(void* operands, Width width) noexcept nogil:
    """Step all lanes on a compiled model, which is observed and stepped as in the generic path."""
    cdef Job* job = <Job*>operands
    cdef StepBatch* batch = get_acting_batch(job)
    cdef int status = OK
    cdef int lane
    cdef Step* step
    batch.count = job.envs.count
    while status == OK and should_continue(job):
        draw_uniforms(job)
        status = observe_lanes(job, batch.steps, make_lane_set(batch.count))
        if status == OK:
            for lane in range(batch.count):
                step = batch.steps[lane]
                step.action = sample_lane_action(
                    job, lane, job.learners[lane], step.index, job.workspace.uniforms[lane], width
                )
                job.workspace.actions[lane] = step.action
        status = status or step_and_record(job, batch, batch.steps, job.stride)
    return status


cdef int run_on_model(Job* job) noexcept nogil:
    return <int>dispatch_vector_count(run_model_for_width, job, job.workspace.policy.column_count)


cdef int run_simple_single_lane(Job* job) noexcept nogil:
    return dispatch_vector_count(run_simple_single_lane_for_width, job, job.workspace.policy.column_count)


cdef int run_general_single_lane(Job* job) noexcept nogil:
    return dispatch_vector_count(run_general_single_lane_for_width, job, job.workspace.policy.column_count)


cdef int run_on_simple_table(Job* job) noexcept nogil:
    if job.envs.count == 1:
        return (<StepLoopFunction>optimization_barrier(<void*>run_simple_single_lane))(job)
    return dispatch_vector_count(run_simple_table_for_width, job, job.workspace.policy.column_count)


cdef int run_on_general_tables(Job* job) noexcept nogil:
    if job.envs.count == 1:
        return (<StepLoopFunction>optimization_barrier(<void*>run_general_single_lane))(job)
    return dispatch_vector_count(run_general_tables_for_width, job, job.workspace.policy.column_count)


cdef int install_fast_path(Job* job) noexcept nogil:
    cdef Learners* learners = job.workspace.learners
    cdef const Policy* policy = &job.workspace.policy
    cdef bint has_mask = job.workspace.layout.has_mask
    cdef bint is_table = job.envs.environments[0].kind == TABLE
    cdef bint is_simple = True
    cdef const Table* table
    cdef int i
    if policy.features.kind != INDEX or learners.greedy or job.workspace.algorithm.count_steps_until_update != NULL:
        return False
    if not is_table and (
        has_mask or job.workspace.algorithm.learn_online != NULL or not is_discrete(&policy.distribution)
    ):
        return False
    if is_table:
        for i in range(job.run_count):
            table = <Table*>job.runs[i].environment.context
            is_simple &= job.runs[i].environment == job.runs[0].environment and is_simple_table(table)
            if has_mask and table.observation_indices != NULL:
                return False
            job.runs[i].learner.masks = table.observations
    if learners.cache == NULL:
        # calloc maps the pages lazily, so unvisited states use no memory.
        learners.cache = calloc(learners.count * compute_cache_size(policy) + CACHE_LINE_SIZE, 1)
    job.fast_path_memory = calloc(LANES, sizeof(char*))
    if learners.cache == NULL or job.fast_path_memory == NULL:
        return NO_MEMORY
    for i in range(job.run_count):
        assign_cache(
            &job.runs[i].learner, policy, <char*>align_to_cache_line(learners.cache) + i * compute_cache_size(policy)
        )
    if job.workspace.algorithm.learn_online != NULL:
        return False
    if not is_table:
        job.run_steps = run_on_model
    else:
        job.run_steps = run_on_simple_table if is_simple else run_on_general_tables
    job.needs_features = False
    if job.workspace.algorithm.count_episodes_until_update != NULL:
        job.workspace.policy.distribution.look_up = look_up_cached_probabilities
        job.workspace.policy.distribution.context = job
        job.workspace.algorithm.on_theta_update = refresh_updated_rows
    return True


vtable_address = get_fast_path_address(install_fast_path)
