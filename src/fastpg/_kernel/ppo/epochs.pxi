# The epochs of one update. The policy and the critic are independent, so two threads can train them.
from libc.stdint cimport int32_t, uint64_t, uint8_t

from fastpg._kernel.math.random cimport Stream, next_uint64
from fastpg._kernel.rollout.buffer cimport Rollout, Transition
from fastpg._kernel.simd.floats cimport flush_subnormals, restore_float_mode
from fastpg._kernel.utils.cancellation cimport Cancellation, poll_cancellation


cdef enum:
    CANDIDATE_CHUNK_SIZE = 16  # samples, each of which has a row for every candidate
    CHUNKS_BETWEEN_POLLS = 16


cdef struct Fit:
    # The training state of one network during an update.
    Network network
    void (*add_gradient)(Fit*, const int32_t* samples, Py_ssize_t count, float weight) noexcept nogil
    const Rollout* rollout
    const Config* config
    const double* weights  # for each transition
    float* targets  # for each transition: its standardized advantage, or its normalized return
    int32_t* order
    uint64_t stream[4]
    Py_ssize_t chunk_size
    double optimizer_steps
    float step_size
    double second_moment_weight
    Cancellation* cancellation
    bint was_cancelled

    # Used only for the policy:
    ActionLayout layout
    float log_std_step_size
    PolicyChunk chunk
    FloatMatrix candidate_logits  # [candidate, sample]


cdef void add_critic_gradient(Fit* fit, const int32_t* samples, Py_ssize_t count, float weight) noexcept nogil:
    """Add the gradient of −½·(target − value)²."""
    cdef const Transition* transitions = <Transition*>fit.rollout.transitions.data
    cdef Network* network = &fit.network
    cdef float* outputs = network.outputs.data
    cdef Py_ssize_t i
    network.row_count = count
    for i in range(count):
        network.rows[i] = transitions[samples[i]].row
    run_forward(network)
    for i in range(count):
        outputs[i] = weight * (fit.targets[samples[i]] - outputs[i]) * fit.weights[samples[i]]
    for i in range(count, round_up_to_vector(count)):
        outputs[i] = 0
    run_backward(network)


cdef void gather_policy_chunk(Fit* fit, const int32_t* samples, Py_ssize_t count, float weight) noexcept nogil:
    cdef const Transition* transitions = <Transition*>fit.rollout.transitions.data
    cdef const float* actions = <float*>fit.rollout.actions.data
    cdef const Transition* transition
    cdef PolicyChunk* chunk = &fit.chunk
    cdef int64_t* rows = fit.network.rows
    cdef Py_ssize_t row_count = 0
    cdef Py_ssize_t action_size = fit.rollout.action_size
    cdef Py_ssize_t i, k
    chunk.count = count
    for i in range(count):
        transition = &transitions[samples[i]]
        chunk.advantages[i] = fit.targets[samples[i]]
        chunk.old_log_probabilities[i] = transition.log_probability
        chunk.weights[i] = weight * fit.weights[samples[i]]
        for k in range(transition.policy_row_count):
            rows[row_count + k] = transition.policy_row + k
        row_count += transition.policy_row_count
    for k in range(action_size):
        for i in range(count):
            get_row(chunk.actions, k)[i] = actions[samples[i] * action_size + fit.layout.component_indices[k]]
    for i in range(count, round_up_to_vector(count)):
        chunk.weights[i] = 0
    fit.network.row_count = row_count


cdef void apply_masks(
    const Rollout* rollout, const int32_t* samples, Py_ssize_t count, FloatMatrix logits
) noexcept nogil:
    cdef const uint8_t* masks = <uint8_t*>rollout.masks.data
    cdef Py_ssize_t i, j, offset
    for i in range(count):
        offset = samples[i] * rollout.mask_size
        if offset < rollout.masks.size:
            for j in range(rollout.mask_size):
                get_row(logits, j)[i] = get_row(logits, j)[i] if masks[offset + j] else MASKED_LOGIT


cdef void compute_candidate_gradient(Fit* fit, const int32_t* samples, Py_ssize_t count) noexcept nogil:
    """Compute the softmax gradient over the candidates' outputs, temporarily arranged as [candidate, sample]."""
    cdef const Transition* transitions = <Transition*>fit.rollout.transitions.data
    cdef float* outputs = fit.network.outputs.data
    cdef Py_ssize_t row = 0
    cdef Py_ssize_t i, j
    cdef int32_t max_count = 0
    for i in range(count):
        max_count = max(max_count, transitions[samples[i]].policy_row_count)
    cdef FloatMatrix logits = view_corner(fit.candidate_logits, max_count, count)
    for i in range(count):
        for j in range(max_count):
            get_row(logits, j)[i] = outputs[row + j] if j < transitions[samples[i]].policy_row_count else MASKED_LOGIT
        row += transitions[samples[i]].policy_row_count
    cdef ActionLayout layout = ActionLayout(&max_count, 1, NULL, 0, NULL)
    compute_objective_gradient(&fit.chunk, logits, &layout)
    row = 0
    for i in range(count):
        for j in range(transitions[samples[i]].policy_row_count):
            outputs[row + j] = get_row(logits, j)[i]
        row += transitions[samples[i]].policy_row_count
    for j in range(row, round_up_to_vector(row)):
        outputs[j] = 0


cdef void add_policy_gradient(Fit* fit, const int32_t* samples, Py_ssize_t count, float weight) noexcept nogil:
    cdef Network* network = &fit.network
    gather_policy_chunk(fit, samples, count, weight)
    run_forward(network)
    if fit.rollout.has_candidates:
        compute_candidate_gradient(fit, samples, count)
    else:
        if fit.rollout.masks.size:
            apply_masks(fit.rollout, samples, count, network.outputs)
        fit.chunk.log_stds = get_log_std_tensor(network).value.data
        fit.chunk.log_std_gradients = get_log_std_tensor(network).gradient.data
        compute_objective_gradient(&fit.chunk, network.outputs, &fit.layout)
    run_backward(network)


cdef void write_permutation(int32_t* order, Py_ssize_t count, Stream stream) noexcept nogil:
    """Write a random permutation of range(count) to `order`, by the inside-out Fisher–Yates shuffle."""
    cdef Py_ssize_t i, j
    for i in range(count):
        j = ((next_uint64(stream) >> 32) * (i + 1)) >> 32
        order[i] = order[j]
        order[j] = i


cdef void train_on_minibatch(Fit* fit, const int32_t* samples, Py_ssize_t count) noexcept nogil:
    cdef Network* network = &fit.network
    cdef Py_ssize_t block_size = CHUNKS_BETWEEN_POLLS * fit.chunk_size
    cdef Py_ssize_t chunk_start, block_start
    cdef unsigned float_mode
    transpose_weights(network)
    for block_start from 0 <= block_start < count by block_size:
        if poll_cancellation(fit.cancellation):
            fit.was_cancelled = True
            return
        float_mode = flush_subnormals()
        for chunk_start from block_start <= chunk_start < min(block_start + block_size, count) by fit.chunk_size:
            fit.add_gradient(fit, samples + chunk_start, min(fit.chunk_size, count - chunk_start), 1.0 / count)
        restore_float_mode(float_mode)

    cdef OptimizerStep step = plan_optimizer_step(fit.config, fit.optimizer_steps, fit.second_moment_weight)
    cdef int i
    float_mode = flush_subnormals()
    scale_head_gradient(fit)
    for i in range(network.tensor_count):
        compute_direction(&network.tensors[i], &step)
    scale_head_gradient(fit)
    for i in range(network.tensor_count):
        apply_direction(&network.tensors[i], fit.step_size if i <= network.layer_count else fit.log_std_step_size)
    restore_float_mode(float_mode)
    fit.optimizer_steps += 1


cdef void run_epochs(void* argument) noexcept nogil:
    """Train the `Fit` at `argument`. A policy's `chunk` receives the last epoch's mean divergence and entropy."""
    cdef Fit* fit = <Fit*>argument
    cdef Py_ssize_t count = fit.rollout.count
    cdef Py_ssize_t minibatch_count = min(fit.config.minibatches, count)
    cdef Py_ssize_t minibatch, start
    for _ in range(fit.config.epochs):
        write_permutation(fit.order, count, Stream(&fit.stream[0], 1))
        fit.chunk.divergence = fit.chunk.entropy = 0
        for minibatch in range(minibatch_count):
            start = minibatch * count // minibatch_count
            train_on_minibatch(fit, fit.order + start, (minibatch + 1) * count // minibatch_count - start)
            if fit.was_cancelled:
                return
    fit.chunk.divergence /= minibatch_count
    fit.chunk.entropy /= minibatch_count
