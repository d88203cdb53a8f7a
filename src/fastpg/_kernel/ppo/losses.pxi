# Gradients of PPO's objective, min(ρ·A, clip(ρ, 1 ± ε)·A) + entropy_coefficient·H, vectorized over a chunk of samples.
# `compute_objective_gradient` replaces a matrix of outputs, shaped [output, sample], by the gradient for them.
from libc.stdint cimport int32_t

from fastpg._kernel.network.matrix cimport FloatMatrix, get_row
from fastpg._kernel.simd.floats cimport (
    VECTOR_WIDTH, reduce_sum, vec_clip, vec_exp, vec_fma, vec_if_equal, vec_if_less, vec_load, vec_log, vec_max,
    vec_splat, vec_store, vfloat,
)


cdef enum:
    CHUNK_SIZE = 64  # samples, whose activations stay in the level-1 cache

cdef float MASKED_LOGIT = -1e30
cdef float MAX_LOG_RATIO = 4
cdef float LOG_SQRT_TWO_PI = 0.9189385332046728


ctypedef struct ActionLayout:
    # The outputs are the logits of each softmax group, and then the mean of each continuous component.
    const int32_t* group_sizes
    Py_ssize_t group_count
    const float* bounds  # [mean, low and high]
    Py_ssize_t mean_count
    const int32_t* component_indices  # the index in an action of each group and then of each continuous component


ctypedef struct OutputScale:
    # The settings for one component of a Gaussian action.
    float low
    float high
    float max_log_std
    float step_scale  # multiplies the optimizer's steps for the mean
    float bound_penalty
    float entropy_coefficient


ctypedef struct PolicyChunk:
    float advantages[CHUNK_SIZE]
    float old_log_probabilities[CHUNK_SIZE]
    float weights[CHUNK_SIZE]  # 1 / minibatch size for each sample, and 0 past the last
    FloatMatrix actions  # [component, sample], in the order of the outputs
    FloatMatrix scratch  # [output, one vector]
    Py_ssize_t count
    float clip
    float tail_slope  # the clip range is multiplied by max(|A|·tail_slope, 1)
    float entropy_coefficient
    float barrier_coefficient  # multiplies the mean ln p of the allowed actions
    # For each continuous component:
    const float* log_stds
    float* log_std_gradients
    OutputScale* output_scales
    # Weighted sums, accumulated over the chunks:
    float divergence
    float entropy


ctypedef struct Likelihood:
    vfloat log_probability
    vfloat entropy


cdef inline vfloat compute_score_coefficient(
    PolicyChunk* chunk, Py_ssize_t first, Likelihood likelihood
) noexcept nogil:
    """Return the objective's derivative with respect to ln π: ρ·A, or 0 where the clip binds."""
    cdef vfloat weight = vec_load(chunk.weights + first)
    cdef vfloat advantage = vec_load(chunk.advantages + first)
    cdef vfloat old_log_probability = vec_load(chunk.old_log_probabilities + first)
    cdef vfloat log_ratio = vec_clip(likelihood.log_probability - old_log_probability, MAX_LOG_RATIO)
    cdef vfloat ratio = vec_exp(log_ratio)
    cdef vfloat excess = ratio - vec_splat(1)
    cdef vfloat abs_advantage = vec_max(advantage, -advantage)
    cdef vfloat margin = abs_advantage * vec_splat(chunk.clip) * vec_max(
        abs_advantage * vec_splat(chunk.tail_slope), vec_splat(1)
    )
    chunk.divergence += reduce_sum(weight * (excess - log_ratio))
    chunk.entropy += reduce_sum(weight * likelihood.entropy)
    return weight * ratio * vec_if_less(excess * advantage, margin, advantage)


cdef inline vfloat zero_if_masked(vfloat logit, vfloat x) noexcept nogil:
    return vec_if_less(vec_splat(MASKED_LOGIT / 2), logit, x)


cdef inline Likelihood evaluate_softmax(
    const PolicyChunk* chunk, Py_ssize_t first, FloatMatrix logits, const ActionLayout* layout, Likelihood likelihood
) noexcept nogil:
    """Add the softmax groups' terms to `likelihood`, and replace their logits by ln p.

    The scratch space receives a row for each probability, and then the entropy and the allowed count of each group.
    """
    cdef FloatMatrix scratch = chunk.scratch
    cdef vfloat maximum, total, log_total, action, log_p, p, entropy, allowed_count
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t group, end, j
    for group in range(layout.group_count):
        end = start + layout.group_sizes[group]
        maximum = vec_splat(MASKED_LOGIT)
        for j in range(start, end):
            maximum = vec_max(maximum, vec_load(get_row(logits, j) + first))
        total = entropy = allowed_count = vec_splat(0)
        for j in range(start, end):
            log_p = vec_load(get_row(logits, j) + first) - maximum
            p = vec_if_less(vec_splat(-40), log_p, vec_exp(log_p))  # exactly 0 for a masked action
            vec_store(get_row(scratch, j), p)
            total = total + p
            allowed_count = allowed_count + zero_if_masked(log_p, vec_splat(1))
        log_total = vec_log(total)
        total = vec_splat(1) / total
        action = vec_load(get_row(chunk.actions, group) + first)
        for j in range(start, end):
            log_p = vec_load(get_row(logits, j) + first) - maximum - log_total
            p = vec_load(get_row(scratch, j)) * total
            vec_store(get_row(logits, j) + first, log_p)
            vec_store(get_row(scratch, j), p)
            entropy = entropy - p * log_p
            likelihood.log_probability = likelihood.log_probability + vec_if_equal(action, vec_splat(j - start), log_p)
        vec_store(get_row(scratch, logits.rows + 2 * group), entropy)
        vec_store(get_row(scratch, logits.rows + 2 * group + 1), allowed_count)
        likelihood.entropy = likelihood.entropy + entropy
        start = end
    return likelihood


cdef inline void write_softmax_gradient(
    const PolicyChunk* chunk, Py_ssize_t first, FloatMatrix logits, const ActionLayout* layout, vfloat coefficient
) noexcept nogil:
    """Replace each ln p from `evaluate_softmax` by the objective's gradient with respect to its logit."""
    cdef vfloat entropy_weight = vec_load(chunk.weights + first) * vec_splat(chunk.entropy_coefficient)
    cdef vfloat barrier_weight = vec_load(chunk.weights + first) * vec_splat(chunk.barrier_coefficient)
    cdef vfloat action, entropy, uniform, log_p, p, gradient
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t group, j
    for group in range(layout.group_count):
        action = vec_load(get_row(chunk.actions, group) + first)
        entropy = vec_load(get_row(chunk.scratch, logits.rows + 2 * group))
        uniform = vec_splat(1) / vec_load(get_row(chunk.scratch, logits.rows + 2 * group + 1))
        for j in range(start, start + layout.group_sizes[group]):
            # ∂ln π/∂logit = 1[chosen] − p, ∂H/∂logit = −p·(ln p + H), and ∂(mean ln p)/∂logit = uniform − p.
            log_p = vec_load(get_row(logits, j) + first)
            p = vec_load(get_row(chunk.scratch, j))
            gradient = vec_if_equal(action, vec_splat(j - start), coefficient)
            gradient = gradient - p * vec_fma(entropy_weight, log_p + entropy, coefficient)
            gradient = vec_fma(barrier_weight, zero_if_masked(log_p, uniform) - p, gradient)
            vec_store(get_row(logits, j) + first, gradient)
        start += layout.group_sizes[group]


cdef inline vfloat compute_z_score(
    const PolicyChunk* chunk, Py_ssize_t first, FloatMatrix outputs, const ActionLayout* layout, Py_ssize_t j
) noexcept nogil:
    """Return (sample − mean)/σ for the continuous component `j`. The scratch row of its mean holds 1/σ."""
    cdef Py_ssize_t row = outputs.rows - layout.mean_count + j
    cdef vfloat sample = vec_load(get_row(chunk.actions, layout.group_count + j) + first)
    return (sample - vec_load(get_row(outputs, row) + first)) * vec_load(get_row(chunk.scratch, row))


cdef inline void write_gaussian_gradient(
    const PolicyChunk* chunk, Py_ssize_t first, FloatMatrix outputs, const ActionLayout* layout, vfloat coefficient
) noexcept nogil:
    """Replace the means by the objective's gradient, and add the gradient for ln σ to `chunk.log_std_gradients`.

    The objective includes the penalty bound_penalty/2·d², where d is the distance of a mean outside its bounds.
    """
    cdef vfloat weight = vec_load(chunk.weights + first)
    cdef vfloat mean, z, penalty
    cdef const OutputScale* scale
    cdef Py_ssize_t j, row
    for j in range(layout.mean_count):
        # ∂ln π/∂mean = z/σ, ∂ln π/∂ln σ = z² − 1, and ∂H/∂ln σ = 1.
        row = outputs.rows - layout.mean_count + j
        scale = &chunk.output_scales[j]
        z = compute_z_score(chunk, first, outputs, layout, j)
        mean = vec_load(get_row(outputs, row) + first)
        penalty = vec_max(mean - vec_splat(scale.high), vec_splat(0))
        penalty = penalty - vec_max(vec_splat(scale.low) - mean, vec_splat(0))
        penalty = penalty * weight * vec_splat(scale.bound_penalty)
        vec_store(get_row(outputs, row) + first, coefficient * z * vec_load(get_row(chunk.scratch, row)) - penalty)
        chunk.log_std_gradients[j] += reduce_sum(
            vec_fma(coefficient * z, z, weight * vec_splat(scale.entropy_coefficient) - coefficient)
        )


cdef void compute_objective_gradient(
    PolicyChunk* chunk, FloatMatrix outputs, const ActionLayout* layout
) noexcept nogil:
    """Replace `outputs` by the objective's gradient. The components are independent, so their ln π and H add."""
    cdef Likelihood likelihood
    cdef vfloat z, coefficient
    cdef float log_normalizer = 0
    cdef Py_ssize_t first, j
    for j in range(layout.mean_count):
        log_normalizer += chunk.log_stds[j] + LOG_SQRT_TWO_PI
        vec_store(get_row(chunk.scratch, outputs.rows - layout.mean_count + j), vec_exp(vec_splat(-chunk.log_stds[j])))
    for first from 0 <= first < chunk.count by VECTOR_WIDTH:
        likelihood = Likelihood(vec_splat(-log_normalizer), vec_splat(log_normalizer + 0.5 * layout.mean_count))
        for j in range(layout.mean_count):
            z = compute_z_score(chunk, first, outputs, layout, j)
            likelihood.log_probability = vec_fma(z * vec_splat(-0.5), z, likelihood.log_probability)
        likelihood = evaluate_softmax(chunk, first, outputs, layout, likelihood)
        coefficient = compute_score_coefficient(chunk, first, likelihood)
        write_softmax_gradient(chunk, first, outputs, layout, coefficient)
        write_gaussian_gradient(chunk, first, outputs, layout, coefficient)
