# The Python object that owns a Rollout. Its caller must validate all arguments.
cimport cython


cdef enum:
    ARRAY_COUNT = 10


cdef void copy_transition(Rollout* rollout, Py_ssize_t slot, const Rollout* source, Py_ssize_t index) except *:
    """Append a transition of `source` exactly as `collect_transitions` would have."""
    cdef Transition transition = (<Transition*>source.transitions.data)[index]
    cdef int64_t* latest_row = get_latest_row(rollout, slot)
    cdef Py_ssize_t action_bytes = rollout.action_size * sizeof(float)
    cdef Py_ssize_t mask_offset = index * source.mask_size
    cdef Py_ssize_t row
    if latest_row == NULL or not reserve_transitions(rollout, 1):
        raise MemoryError()
    if latest_row[0] == NO_ROW:
        latest_row[0] = copy_row(&rollout.observations, &source.observations, transition.row)
    transition.row = latest_row[0]
    if transition.next_row != NO_ROW:
        transition.next_row = copy_row(&rollout.observations, &source.observations, transition.next_row)
    if rollout.shares_inputs:
        transition.policy_row = transition.row
    else:
        for row in range(transition.policy_row, transition.policy_row + transition.policy_row_count):
            copy_row(&rollout.features, &source.features, row)
        transition.policy_row = rollout.features.row_count - transition.policy_row_count
    if mask_offset < source.masks.size and not append_mask(rollout, <uint8_t*>source.masks.data + mask_offset):
        raise MemoryError()
    latest_row[0] = NO_ROW if transition.ends_episode else transition.next_row
    append_bytes(&rollout.transitions, &transition, sizeof(Transition))
    append_bytes(&rollout.actions, source.actions.data + index * action_bytes, action_bytes)
    rollout.count += 1


cdef void count_rows(InputTable* table) noexcept:
    if table.is_sparse:
        table.row_count = table.row_ends.size // sizeof(int64_t)
    else:
        table.row_count = table.values.size // sizeof(double) // max(table.width, 1)


@cython.final
cdef class RolloutBuffer:
    cdef Rollout rollout
    cdef ByteArray* arrays[ARRAY_COUNT]

    def __cinit__(self, tuple observations, tuple features, bint has_candidates, action_size, mask_size):
        """Create an empty buffer.

        `observations` and `features` are (width, is_sparse) pairs. `features` is None if the policy uses
        `observations`.
        """
        cdef Rollout* rollout = &self.rollout
        self.arrays[:] = [
            &rollout.transitions, &rollout.actions, &rollout.masks, &rollout.latest_rows,
            &rollout.observations.values, &rollout.observations.indices, &rollout.observations.row_ends,
            &rollout.features.values, &rollout.features.indices, &rollout.features.row_ends,
        ]
        rollout.observations.width, rollout.observations.is_sparse = observations
        rollout.features.width, rollout.features.is_sparse = features or (0, False)
        rollout.shares_inputs = features is None
        rollout.has_candidates = has_candidates
        rollout.action_size = action_size
        rollout.mask_size = mask_size
        if has_candidates and not reserve_bytes(&rollout.scratch, rollout.observations.width * sizeof(double)):
            raise MemoryError()

    def __dealloc__(self):
        for i in range(ARRAY_COUNT):
            if self.arrays[i] != NULL:
                free(self.arrays[i].data)
        free(self.rollout.scratch.data)

    @property
    def address(self):
        return <size_t>&self.rollout

    @property
    def count(self):
        return self.rollout.count

    @property
    def target_count(self):
        return self.rollout.target_count

    def clear(self, Py_ssize_t target_count):
        clear_rollout(&self.rollout)
        self.rollout.target_count = target_count

    def unlink_slots(self, slot_indices):
        """Record that the next transition of each slot in `slot_indices` does not continue its latest one."""
        for slot in slot_indices:
            unlink_slot(&self.rollout, slot)

    def unlink_all_slots(self):
        self.rollout.latest_rows.size = 0

    def read_array(self, int index):
        return self.arrays[index].data[:self.arrays[index].size] if self.arrays[index].size else b""

    def write_arrays(self, list contents):
        """Replace all the arrays by `contents`, which has the bytes of each."""
        cdef bytes content
        for i, content in enumerate(contents):
            if not reserve_bytes(self.arrays[i], len(content) + 4 * sizeof(double)):  # as `reserve_rows` does
                raise MemoryError()
        for i, content in enumerate(contents):
            self.arrays[i].size = 0
            append_bytes(self.arrays[i], <char*>content, len(content))
        self.rollout.count = self.rollout.transitions.size // sizeof(Transition)
        count_rows(&self.rollout.observations)
        count_rows(&self.rollout.features)

    def merge_transitions(self, list sources, source_indices, indices, slot_indices):
        """Append transition `indices[k]` of `sources[source_indices[k]]` to slot `slot_indices[k]`, for each k."""
        cdef const int64_t* source_data = <int64_t*>get_address(source_indices)
        cdef const int64_t* index_data = <int64_t*>get_address(indices)
        cdef const int64_t* slot_data = <int64_t*>get_address(slot_indices)
        cdef Py_ssize_t k
        for k in range(len(indices)):
            copy_transition(
                &self.rollout, slot_data[k], &(<RolloutBuffer>sources[source_data[k]]).rollout, index_data[k]
            )
