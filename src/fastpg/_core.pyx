"""Python bindings that pass NumPy arrays to the kernel's modules. Callers must validate all arguments.

This module does no numerical work, so one build serves every instruction set.
"""
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc

from fastpg._kernel.features cimport feature_map
from fastpg._kernel.learners cimport budget as budgets
from fastpg._kernel.learners.learner cimport Counters
from fastpg._kernel.math.random cimport Stream, seed_stream
from fastpg._kernel.rollout.step_batch cimport LANES
from fastpg._kernel.rollout.trajectory cimport MAX_EPISODE_STEPS
from fastpg._kernel.runner.episode_slots cimport EpisodeSlot
from fastpg._kernel.runner.job cimport PausedEpisode
from fastpg._kernel.simd.f64x4 cimport CACHE_LINE_SIZE, cpu_has_avx2, cpu_has_avx512
from fastpg._kernel.utils.buffers cimport as_matrix, get_address
from fastpg._kernel.utils.rows cimport Matrix, get_matrix_row
from fastpg._kernel.utils.status cimport is_isolated_failure

import numpy


cdef object make_struct_dtype(dict fields, Py_ssize_t size, str saved_keys):
    """Build a struct's dtype from its zeroed `fields`, each of which is an 8-byte scalar or an array of uint64.

    `saved_keys` names the fields in order. Saved files use those names, so they stay the same if a field is renamed.
    """
    dtype = numpy.dtype([
        (key, "u8", len(value)) if isinstance(value, list) else (key, "f8" if isinstance(value, float) else "i8")
        for key, value in zip(saved_keys.split(), fields.values(), strict=True)
    ])
    if dtype.itemsize != size:
        raise TypeError(f"the dtype {dtype} has {dtype.itemsize} bytes, but its struct has {size}")
    return dtype


cdef Counters zeroed_counters
cdef EpisodeSlot zeroed_slot
cdef PausedEpisode zeroed_paused_episode

COUNTERS = make_struct_dtype(
    zeroed_counters,
    sizeof(Counters),
    "updates average_reward episodes steps steps_to_replay gymnasium_calls batch_episodes batch_is_uncentred "
    "baseline_sum baseline_count key",
)
EPISODE_SLOT = make_struct_dtype(zeroed_slot, sizeof(EpisodeSlot), "stream begun")
PAUSED_EPISODE = make_struct_dtype(
    zeroed_paused_episode,
    sizeof(PausedEpisode),
    "environment_stream policy_stream length total table_state number finished",
)
INDEX = feature_map.INDEX
SPARSE = feature_map.SPARSE
DENSE = feature_map.DENSE
CANDIDATES = feature_map.CANDIDATES
LANE_COUNT = LANES
max_episode_steps = MAX_EPISODE_STEPS


cdef void* allocate_zeroed(Py_ssize_t size) except NULL:
    cdef void* memory = calloc(size + CACHE_LINE_SIZE, 1)  # the extra bytes allow cache-line alignment
    if memory == NULL:
        raise MemoryError()
    return memory


def open_streams(key, stream_indices, out):
    """Write to row i of `out` the four-word state of stream `stream_indices[i]` of `key`."""
    cdef const uint64_t* key_words = <uint64_t*>get_address(key)
    cdef const int64_t* index_data = <int64_t*>get_address(stream_indices)
    cdef Matrix rows = as_matrix(out)
    cdef Py_ssize_t i
    for i in range(len(stream_indices)):
        seed_stream(Stream(<uint64_t*>get_matrix_row(rows, i), 1), key_words, index_data[i])


def is_run_failure(int status):
    """Return whether `status` stops only its own run, and not the other runs of a sweep."""
    return is_isolated_failure(status)


def supports_avx2():
    return cpu_has_avx2()


def supports_avx512():
    return cpu_has_avx512()


def get_remaining_fraction(budget):
    return budgets.get_remaining_fraction(<budgets.Budget*>get_address(budget))


def estimate_total_steps(budget):
    return budgets.estimate_total_steps(<budgets.Budget*>get_address(budget))


include "_kernel/bindings/signals.pxi"
include "_kernel/bindings/feature_map.pxi"
include "_kernel/bindings/learners.pxi"
include "_kernel/bindings/steps.pxi"
include "_kernel/bindings/environment.pxi"
include "_kernel/bindings/observations.pxi"
include "_kernel/bindings/statistics.pxi"
include "_kernel/bindings/metrics.pxi"
include "_kernel/bindings/episode_slots.pxi"
include "_kernel/bindings/job.pxi"
