"""The native runner, which owns the loop and steps built-in, tabular and compiled environments."""
from ..rollout.step cimport Layout, add_record_field, align_to_vector
from .episodic cimport run_episodes
from .job cimport MAX_PENDING_EPISODES, Job, NativeRunner
from .online cimport run_transitions
from .scratch cimport add_sample_field, allocate_workspace, get_features_size, get_probabilities_size
from .vector_step cimport run_episodic_steps, run_online_steps


cdef enum:
    MAX_EPISODE_BYTES = 1 << 21  # limit on one episode's records, including cached fields


cdef Py_ssize_t add_cached_field(const Job* job, Layout* layout, Py_ssize_t field_size) noexcept nogil:
    """Add a field to `layout` and return its offset, or return 0 if an episode could then exceed MAX_EPISODE_BYTES."""
    cdef Py_ssize_t record_size = layout.size + align_to_vector(field_size)
    cdef int i
    for i in range(job.run_count):
        if not 0 < job.runs[i].environment.horizon <= MAX_EPISODE_BYTES // record_size:
            return 0
    return add_record_field(layout, field_size)


cdef int init_job(Job* job) noexcept nogil:
    """Complete the record layout, allocate the workspace, and select the generic step loop if no fast path did."""
    cdef bint is_online = job.workspace.algorithm.learn_online != NULL
    cdef bint learns_from_episodes = job.workspace.learners.learning and not is_online
    cdef Layout layout = job.workspace.layout
    add_sample_field(&job.workspace, &layout)
    layout.elapsed = add_record_field(
        &layout, (job.envs.environments[0].is_timed and job.record_episode != NULL) * sizeof(double)
    )
    if job.metrics != NULL and job.metrics.multipliers != NULL and job.record_episode != NULL:
        job.original_reward_field = add_record_field(&layout, sizeof(double))
    if learns_from_episodes and job.needs_features:  # cache them, so that the algorithm need not recompute them
        if not job.workspace.policy.features.is_affine:
            layout.features = add_cached_field(job, &layout, get_features_size(&job.workspace, &layout))
        # θ is frozen until the episode has been learned from.
        if job.workspace.algorithm.count_episodes_until_update != NULL:
            layout.probabilities = add_cached_field(job, &layout, get_probabilities_size(&job.workspace, &layout))
    cdef int status = allocate_workspace(&job.workspace, layout)
    job.workspace.policy.distribution.stores_probabilities |= is_online
    job.workspace.policy.distribution.has_shared_theta = job.run_count == 1
    job.stride = layout.size if job.record_episode != NULL or learns_from_episodes and job.needs_steps else 0
    job.max_lanes = job.workspace.capacity
    job.max_pending = MAX_PENDING_EPISODES
    job.workspace.pending_steps.is_enabled = True
    if job.heuristic.is_stateful:
        job.max_lanes = job.max_pending = 1
    job.step_cost += job.workspace.step_cost
    if job.run_steps == NULL:
        job.run_steps = run_online_steps if is_online else run_episodic_steps
    return status


cdef int run_chunk(Job* job) noexcept nogil:
    return run_episodes(job) if job.workspace.algorithm.learn_online == NULL else run_transitions(job)


cdef NativeRunner vtable = NativeRunner(init_job, run_chunk)
vtable_address = <size_t>&vtable
