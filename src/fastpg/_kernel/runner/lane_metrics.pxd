"""The transfer of a model's metrics from its lanes to the run's `Metrics`. Every function requires `job.metrics`.

From `job.metric_offset`, a lane's state holds each metric's value in the latest step, and then its episode total.
"""
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ..envs.environment cimport get_state_field
from ..rollout.step cimport Step, get_step_field
from .job cimport Job, PendingEpisode
from .metrics cimport compute_penalty
from .statistics cimport add_reward_to_curve, count_reward


cdef inline const double* get_step_metrics(const Job* job, int lane) noexcept nogil:
    return get_state_field(&job.envs, lane, job.metric_offset)


cdef inline const double* get_running_totals(const Job* job, int lane) noexcept nogil:
    return get_step_metrics(job, lane) + job.metrics.count


cdef inline double* get_saved_totals(const Job* job, const PendingEpisode* pending) noexcept nogil:
    return job.saved_metric_totals + (pending - &job.episodes[0]) * job.metrics.count


cdef inline void save_metric_totals(Job* job, int lane) noexcept nogil:
    """Copy the totals of the episode in `lane`, so that they outlive the lane's state."""
    memcpy(get_saved_totals(job, job.lanes[lane]), get_running_totals(job, lane), job.metrics.count * sizeof(double))


cdef inline void penalize_step(Job* job, int lane, Step* step) noexcept nogil:
    """Subtract the penalty from the reward that the algorithm learns from. The statistics keep the original."""
    if job.original_reward_field:
        get_step_field(step, job.original_reward_field)[0] = step.reward
    step.reward -= compute_penalty(job.metrics, get_step_metrics(job, lane))


cdef inline void count_saved_totals(Job* job, const PendingEpisode* pending, double elapsed) noexcept nogil:
    """Add an episode to each metric's overall rate, if its steps were not counted one by one."""
    cdef Py_ssize_t i
    for i in range(job.metrics.count):
        count_reward(job.metrics.statistics[i], get_saved_totals(job, pending)[i], elapsed)


cdef inline void add_metrics_to_curves(Job* job, double elapsed, int64_t position) noexcept nogil:
    """Add the increase of the totals in lane 0 since `save_metric_totals` to the bin that contains step `position`."""
    cdef double increase
    cdef Py_ssize_t i
    for i in range(job.metrics.count):
        increase = get_running_totals(job, 0)[i] - get_saved_totals(job, job.lanes[0])[i]
        add_reward_to_curve(&job.metrics.statistics[i].rewards, increase, elapsed, position)
