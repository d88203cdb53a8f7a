"""The metrics of one run: quantities besides the reward, which a constraint turns into a penalty."""
from libc.stdint cimport int64_t

from .statistics cimport Statistics, count_episode, count_step


ctypedef struct Window:
    # Counts since the latest update of the Lagrange multipliers. A sample is a step or an episode.
    double sample_count
    double step_count
    double elapsed
    double episode_count
    double episode_steps  # total length of those episodes


ctypedef struct Metrics:
    Py_ssize_t count
    Statistics** statistics  # one for each metric, which takes the role of the reward there
    # The other fields are NULL without constraints.
    const double* multipliers
    Window* window
    double* sums  # of the window's samples: one for each metric, and then one for the reward
    double* squares  # the same for the squared samples


cdef inline double compute_penalty(const Metrics* metrics, const double* values) noexcept nogil:
    """Return Σ λ·value for the metric `values` of one step."""
    cdef double penalty = 0
    cdef Py_ssize_t i
    if metrics.multipliers != NULL:
        for i in range(metrics.count):
            penalty += metrics.multipliers[i] * values[i]
    return penalty


cdef inline void add_window_sample(
    Metrics* metrics, const double* values, double reward, int64_t step_count, double elapsed
) noexcept nogil:
    cdef double value
    cdef Py_ssize_t i
    if metrics.window == NULL:
        return
    metrics.window.sample_count += 1
    metrics.window.step_count += step_count
    metrics.window.elapsed += elapsed
    for i in range(metrics.count + 1):
        value = values[i] if i < metrics.count else reward
        metrics.sums[i] += value
        metrics.squares[i] += value * value


cdef inline void count_metric_step(
    Metrics* metrics, const double* values, double reward, double elapsed
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(metrics.count):
        count_step(metrics.statistics[i], values[i], elapsed)
    add_window_sample(metrics, values, reward, 1, elapsed)


cdef inline void count_metric_episode(Metrics* metrics, const double* totals, int64_t length) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(metrics.count):
        count_episode(metrics.statistics[i], totals[i], length)
    if metrics.window != NULL:
        metrics.window.episode_count += 1
        metrics.window.episode_steps += length
