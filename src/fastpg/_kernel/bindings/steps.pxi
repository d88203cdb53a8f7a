# Python exchanges steps as named arrays with one row per step, so only the kernel knows the record layout.
from libc.string cimport memcpy, memset

from fastpg._kernel.distributions.distribution cimport get_mask_size
from fastpg._kernel.learners.workspace cimport Workspace
from fastpg._kernel.rollout.step cimport Layout, Step, align_to_vector
from fastpg._kernel.rollout.trajectory cimport Trajectory, get_step
from fastpg._kernel.runner.buffer_layout cimport get_critic_state_size
from fastpg._kernel.runner.scratch cimport get_probabilities_size
from fastpg._kernel.utils.buffers cimport as_matrix
from fastpg._kernel.utils.rows cimport Matrix, get_matrix_row

import numpy


cdef list list_record_fields(const Workspace* workspace):
    """Return the name, dtype, shape and offset of each field of a step record, and whether it is by reference."""
    cdef const Layout* layout = &workspace.layout
    cdef Py_ssize_t sample_size = workspace.policy.distribution.sample_size
    cdef Py_ssize_t probability_count = layout.probabilities and get_probabilities_size(workspace, layout) // 8
    cdef Py_ssize_t mask_size = layout.has_mask * get_mask_size(&workspace.policy.distribution)
    cdef Step step
    cdef char* start = <char*>&step
    fields = [
        ("rewards", "f8", (), <char*>&step.reward - start, False),
        ("discounts", "f8", (), <char*>&step.discount - start, False),
        ("indices", "i4", (), <char*>&step.index - start, False),
        ("actions", "f8", (sample_size,), layout.sample, False) if sample_size
        else ("actions", "i4", (), <char*>&step.action - start, False),
        ("observations", "f8", (layout.observation_size,), layout.observation, layout.by_reference),
        ("masks", "?", (mask_size,), layout.mask, layout.by_reference),
        ("critic_states", "f8", (get_critic_state_size(workspace),), layout.critic_state, False),
        ("elapsed", "f8", () if layout.elapsed else (0,), layout.elapsed, False),
        ("parameters", "f8", (probability_count,), layout.probabilities, False),
    ]
    return [field for field in fields if field[2] != (0,)]


cdef dict read_steps(const Workspace* workspace, const Trajectory* trajectories, Py_ssize_t count):
    """Return the concatenated steps of `count` trajectories, with one array per field."""
    cdef Py_ssize_t step_count = 0
    cdef Py_ssize_t i, t, row, offset
    cdef const Step* step
    cdef const char* source
    cdef bint by_reference
    cdef Matrix out
    for i in range(count):
        step_count += trajectories[i].length
    arrays = {}
    for name, dtype, shape, offset, by_reference in list_record_fields(workspace):
        arrays[name] = numpy.empty((step_count, *shape), dtype)
        out = as_matrix(arrays[name])
        row = 0
        for i in range(count):
            for t in range(trajectories[i].length):
                step = get_step(trajectories + i, t)
                source = step.observation_ptr if by_reference else <char*>step
                memcpy(get_matrix_row(out, row), source + offset, out.stride)
                row += 1
    return arrays


cdef void write_steps(
    const Workspace* workspace, const Trajectory* trajectories, Py_ssize_t count, dict arrays
) except *:
    """Fill the step records of `count` trajectories from `arrays`. Their lengths must already be set."""
    cdef Py_ssize_t i, t, row, offset
    cdef bint is_padded
    cdef char* target
    cdef Matrix source
    for name, dtype, shape, offset, _ in list_record_fields(workspace):
        array = numpy.array(arrays[name], dtype, order="C")  # a copy, since a view of one row may have any stride
        source = as_matrix(array)
        row = 0
        is_padded = len(shape)
        for i in range(count):
            for t in range(trajectories[i].length):
                target = <char*>get_step(trajectories + i, t) + offset
                memset(target, 0, align_to_vector(source.stride) * is_padded)
                memcpy(target, get_matrix_row(source, row), source.stride)
                row += 1
