"""Storage of multi-discrete and continuous actions in the `sample` field of a step record."""
from libc.string cimport memcpy

from ..rollout.step_batch cimport StepBatch
from ..simd.vectors cimport copy_padded
from ..utils.rows cimport get_lane_row
from .distribution cimport Distribution


cdef inline void write_samples(
    const Distribution* distribution, StepBatch* batch, const double* samples
) noexcept nogil:
    cdef int lane
    for lane in range(batch.count):
        copy_padded(
            get_lane_row(batch.samples, lane), samples + lane * distribution.action_size, distribution.action_size
        )


cdef inline void read_samples(const Distribution* distribution, StepBatch* batch, double* samples) noexcept nogil:
    cdef int lane
    for lane in range(batch.count):
        memcpy(
            samples + lane * distribution.action_size, get_lane_row(batch.samples, lane),
            distribution.action_size * sizeof(double),
        )


cdef inline void init_vector_action_vtable(Distribution* distribution, int action_size) noexcept nogil:
    distribution.action_size = distribution.draw_count = distribution.sample_size = action_size
    distribution.write_samples = write_samples
    distribution.read_samples = read_samples
