"""The state of one call on a native environment: its runs, and the lanes that step their episodes."""
from libc.stdint cimport int64_t, uint64_t

from ..envs.environment cimport Environment, VectorEnv
from ..learners.learner cimport Episode, Learner, Transitions
from ..learners.workspace cimport Workspace
from ..rollout.step_batch cimport LANES, BatchFunction
from ..utils.rows cimport Matrix
from .metrics cimport Metrics
from .statistics cimport Statistics


cdef enum:
    MAX_PENDING_EPISODES = 256  # episodes that are running, or finished and queued behind an earlier one


cdef struct PendingEpisode

ctypedef struct Run:
    Learner learner
    Statistics* statistics
    const Environment* environment
    PendingEpisode* oldest  # head of the queue of episodes that have begun but not been learned from
    PendingEpisode* newest
    int64_t pending_count
    double mean_length  # moving average of the episode length
    int status


cdef struct PendingEpisode:
    Episode episode
    Run* run
    PendingEpisode* next  # in its run's queue, or in the free list
    int64_t ordinal  # index among the run's episodes in this call
    int64_t start_step  # value of `Job.step_count` when the episode began
    int64_t length
    int64_t unrecorded_steps  # steps taken in an earlier call
    int64_t step_limit
    int limit_reason  # the end reason at `step_limit`; if negative, an error status
    double total_reward
    double total_time  # elapsed time, if the environment is timed


ctypedef struct PausedEpisode:
    # The saved state of an online learner's episode, which may pause after any step and resume in a later call.
    uint64_t environment_stream[4]
    uint64_t policy_stream[4]
    int64_t length  # 0 if no episode is paused
    double total_reward
    int64_t table_state
    int64_t episode_index  # seeds the episode's random streams
    int64_t finished_count  # episodes that this slot has finished


ctypedef struct Failure:
    int run
    int64_t episode
    int64_t step  # −1 for the reset


ctypedef struct Heuristic:
    BatchFunction function
    const void* context
    bint takes_index
    bint is_stateful  # if true, episodes must run one at a time


cdef struct Job:
    # Arrays that are accessed as vectors come first, so that they are aligned to cache lines.
    uint64_t streams[4 * LANES]  # the policy's random streams
    double total_rewards[LANES]
    VectorEnv envs  # `envs.count` is the number of active lanes
    Workspace workspace  # its acting batch holds each lane's θ and current step record
    PendingEpisode* lanes[LANES]
    Learner* learners[LANES]
    int64_t event_steps[LANES]  # `step_count` at which each lane reaches its step limit or runs out of records
    int64_t step_count  # vector steps so far; in each, every active lane takes one step
    int64_t next_event_step  # lower bound on `event_steps`
    int64_t stop_step  # `run_steps` returns at this `step_count`, or earlier if an episode ends
    unsigned ended  # bitmask of lanes whose episode has ended or failed
    Py_ssize_t stride  # bytes between step records, or 0 if steps are not stored
    int max_lanes
    int max_pending
    bint is_sequential  # only one lane is active for the whole episode, so its noise can be drawn in advance
    bint prefers_sequential  # a fast path runs single episodes faster than the generic path runs a few lanes

    Run runs[LANES]
    int run_count
    bint in_sweep  # if true, the arithmetic must not depend on `run_count`
    PendingEpisode episodes[MAX_PENDING_EPISODES]
    PendingEpisode* free_list
    int initialized_count  # elements of `episodes` that have been used
    int64_t allocated_bytes
    int64_t uncounted_steps  # steps of the pending episodes
    int64_t cost_since_poll  # approximate operations since the last poll for cancellation
    int64_t step_cost
    Failure failure

    # An online algorithm has one episode slot per run, or several slots that share a single run.
    Transitions transitions
    int slots_per_run
    int first_slot  # index of this job's first slot, if the run's slots are divided among threads
    int total_slot_count  # slots of the run, over all threads
    PausedEpisode* paused
    Matrix paused_states

    int (*record_episode)(Job*, const Episode*) noexcept nogil  # may be NULL
    void* recorder
    Heuristic heuristic  # replaces the policy, if set

    # A fast path replaces `run_steps` or part of the algorithm's vtable, and may set the other fields.
    int (*run_steps)(Job*) noexcept nogil
    int (*run_short_episodes)(Job*, Run*) noexcept nogil  # runs and learns from whole episodes without using lanes
    void (*on_resume)(Job*) noexcept nogil  # called whenever all lanes start empty
    void (*on_pause)(Job*) noexcept nogil  # called after each chunk of an online algorithm
    # Called before `last_lane` is moved into `lane`.
    void (*on_release_lane)(Job*, int lane, int last_lane) noexcept nogil
    bint needs_steps  # the algorithm reads the step records
    bint needs_features  # the algorithm benefits from features and probabilities cached in the records
    void* fast_path_memory

    Metrics* metrics  # of a single run, or NULL
    Py_ssize_t metric_offset  # in a lane's state
    double* saved_metric_totals  # one row for each of `episodes`
    Py_ssize_t original_reward_field  # offset of the unpenalized reward in a recorded step, or 0


ctypedef struct NativeRunner:
    int (*init_job)(Job*) noexcept nogil  # called after the fast paths are installed
    int (*run_chunk)(Job*) noexcept nogil  # runs until the budget is exhausted or the deadline passes


ctypedef int (*InstallFastPath)(Job*) noexcept nogil  # returns whether the fast path was installed, or NO_MEMORY


cdef inline size_t get_fast_path_address(InstallFastPath install) noexcept:
    return <size_t>install
