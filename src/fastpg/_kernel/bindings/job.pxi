cimport cython
from libc.stdlib cimport free

from fastpg._kernel.envs cimport environment as envs
from fastpg._kernel.learners.learner cimport TERMINATED, Episode
from fastpg._kernel.learners.workspace cimport bind_learner
from fastpg._kernel.rollout.step cimport get_step_field
from fastpg._kernel.rollout.step_batch cimport BatchFunction
from fastpg._kernel.rollout.trajectory cimport Trajectory, free_trajectory, get_step
from fastpg._kernel.runner.job cimport (
    MAX_PENDING_EPISODES, Heuristic, InstallFastPath, Job, NativeRunner, PausedEpisode, Run,
)
from fastpg._kernel.runner.scratch cimport free_workspace, init_workspace
from fastpg._kernel.simd.f64x4 cimport align_to_cache_line
from fastpg._kernel.utils.buffers cimport as_matrix, get_address
from fastpg._kernel.utils.cancellation cimport Cancellation
from fastpg._kernel.utils.lock cimport LOCK_LONG, acquire_spinlock, release_spinlock
from fastpg._kernel.utils.status cimport BUSY, NO_MEMORY, OK

import numpy


cdef enum:
    COMPILED_STEP_COST = 1 << 13  # the assumed cost of a user's step function, which may be slow
    INITIAL_MEAN_LENGTH = 1000  # the assumed episode length, unless the horizon is shorter


cdef int record_episode(Job* job, const Episode* episode) noexcept with gil:
    """Append the steps of `episode` to `job.recorder`, followed by the final observation unless it terminated."""
    cdef Trajectory steps = episode.steps
    steps.length += episode.end_reason != TERMINATED
    try:
        arrays = read_steps(&job.workspace, &steps, 1)
        if job.original_reward_field:
            for i in range(episode.steps.length):
                arrays["rewards"][i] = get_step_field(get_step(&steps, i), job.original_reward_field)[0]
        (<list>job.recorder).append((arrays, episode.end_reason != TERMINATED))
    except MemoryError:
        return NO_MEMORY
    return OK


@cython.final
cdef class NativeJob:
    """A group of runs on native environments. Run i uses learner i, `environments[i]` and `statistics[i]`."""
    cdef Job* c
    cdef const NativeRunner* runner
    cdef void* memory
    cdef list owners

    def __cinit__(
        self, size_t runner_address, Learners learners, list environments, list statistics, list recorded_episodes,
        in_sweep,
    ):
        self.runner = <NativeRunner*>runner_address
        self.memory = allocate_zeroed(sizeof(Job))
        self.c = <Job*>align_to_cache_line(self.memory)
        self.owners = [learners, environments, statistics, recorded_episodes]
        cdef Environment environment = environments[0]
        cdef Run* run
        init_workspace(&self.c.workspace, &learners.c)
        self.c.workspace.layout = environment.build_layout()
        self.c.run_count = len(statistics)
        self.c.in_sweep = in_sweep
        self.c.needs_steps = self.c.needs_features = True
        self.c.step_cost = COMPILED_STEP_COST if environment.c.kind == envs.COMPILED else 0
        for i in range(self.c.run_count):
            run = &self.c.runs[i]
            environment = environments[i]
            environment.set_learning(learners.c.learning)
            bind_learner(&run.learner, &learners.c, i)
            run.statistics = &(<Statistics>statistics[i]).c
            run.environment = &environment.c
            self.c.envs.is_mixed |= run.environment != self.c.runs[0].environment
            run.mean_length = min(environment.c.horizon or INITIAL_MEAN_LENGTH, INITIAL_MEAN_LENGTH)
        if self.c.runs[0].statistics.history.capacity:
            self.c.workspace.history = &self.c.runs[0].statistics.history
        if recorded_episodes is not None:
            self.c.record_episode = record_episode
            self.c.recorder = <void*>recorded_episodes
        if envs.init_vector_env(&self.c.envs, &environment.c) != OK:
            raise MemoryError()

    def __dealloc__(self):
        if self.memory == NULL:
            return
        for i in range(MAX_PENDING_EPISODES):
            if self.c.episodes[i].episode.steps.memory != NULL:
                free_trajectory(&self.c.episodes[i].episode.steps)
        free_workspace(&self.c.workspace)
        free(self.c.envs.memory)
        free(self.c.fast_path_memory)
        free(self.memory)

    def set_episode_slots(
        self, paused_episodes, paused_states, list slot_arrays, int first_slot=0, int total_slot_count=0
    ):
        """Set the per-slot arrays of an online algorithm. Every run has the same number of episode slots.

        If `total_slot_count` is not 0, the job has only some of a run's slots, starting at `first_slot`.
        """
        self.owners += [paused_episodes, paused_states, slot_arrays[:]]
        self.c.paused = <PausedEpisode*>get_address(paused_episodes)
        self.c.paused_states = as_matrix(paused_states)
        self.c.slots_per_run = len(paused_episodes) // self.c.run_count
        self.c.first_slot = first_slot
        self.c.total_slot_count = total_slot_count or self.c.slots_per_run
        bind_matrices(self.c.workspace.slot_arrays, slot_arrays)

    def set_heuristic(self, size_t function, context, bint takes_index, bint is_stateful):
        self.owners.append(context)
        self.c.heuristic = Heuristic(<BatchFunction>function, get_address(context), takes_index, is_stateful)

    def set_metrics(self, Metrics metrics, Py_ssize_t state_offset):
        """Record the metrics of a single run, which start at `state_offset` in the state of each lane."""
        saved_totals = numpy.zeros((MAX_PENDING_EPISODES, metrics.c.count))
        self.owners += [metrics, saved_totals]
        self.c.metrics = &metrics.c
        self.c.metric_offset = state_offset
        self.c.saved_metric_totals = <double*>get_address(saved_totals)

    def install_fast_path(self, size_t installer_address):
        """Call the installer at `installer_address`, and return whether its fast path applies."""
        cdef int result = (<InstallFastPath>installer_address)(self.c)
        if result == NO_MEMORY:
            raise MemoryError()
        return result != 0

    def open(self):
        if self.runner.init_job(self.c) != OK:
            raise MemoryError()

    def get_statuses(self):
        return [self.c.runs[i].status for i in range(self.c.run_count)]

    def get_failure_location(self):
        """Return the run, the episode in this call and the step (−1 for the reset) where the environment failed."""
        return self.c.failure.run, self.c.failure.episode, self.c.failure.step

    def get_fault(self):
        return get_env_fault(&self.c.envs)

    def run_chunk(self, double seconds, stop_flag):
        """Run until the budgets are spent, a rollout is full or about `seconds` have passed. Return a status.

        If `stop_flag` is not None, it is polled for cancellation instead of Python's signals.
        """
        cdef const unsigned char* flag_data = <unsigned char*>get_address(stop_flag)
        cdef Job* job = self.c
        cdef int status, i
        if not acquire_spinlock(job.workspace.learners.lock, LOCK_LONG):
            return BUSY
        job.workspace.cancellation = Cancellation(poll_python, read_clock() + seconds, 0, False, flag_data)
        for i in range(job.run_count):  # invalidate the caches, since the user may have modified θ
            job.runs[i].learner.version = job.workspace.learners.version + 1
        with nogil:
            status = self.runner.run_chunk(job)
        for i in range(job.run_count):
            job.workspace.learners.version = max(job.workspace.learners.version, job.runs[i].learner.version)
        release_spinlock(job.workspace.learners.lock)
        return raise_if_interrupted(status)
