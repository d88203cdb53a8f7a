# A Gaussian's σ may converge to any order of magnitude, so the steps of its mean are scaled in proportion to σ.
from libc.math cimport sqrt

from fastpg._kernel.estimation.schedule cimport compute_std_limit, measure_action_magnitude
from fastpg._kernel.math.elementary cimport power
from fastpg._kernel.math.variates cimport scalar_log


cdef double measure_noise_cost(const Fit* fit) noexcept nogil:
    """Return the t statistic of the covariance of the advantages with ln π. It is positive if noise reduces reward."""
    cdef const Transition* transitions = <Transition*>fit.rollout.transitions.data
    cdef double mean = 0
    cdef double total = 0
    cdef double squares = 0
    cdef double product
    cdef Py_ssize_t count = fit.rollout.count
    cdef Py_ssize_t i
    for i in range(count):
        mean += transitions[i].log_probability
    mean /= count
    for i in range(count):
        product = fit.weights[i] * fit.targets[i] * (transitions[i].log_probability - mean)
        total += product
        squares += product * product
    return total / sqrt(squares) if squares > 0 else 0


cdef void compute_output_scales(Fit* fit, double remaining_fraction, double noise_cost) noexcept nogil:
    """Fill `fit.chunk.output_scales` from the current σ of each output.

    A small σ gets an extra entropy bonus, which fades as `noise_cost` grows. Early in the budget, a very small σ keeps
    the bonus regardless of `noise_cost`.
    """
    cdef const Config* config = fit.config
    cdef double std_limit = compute_std_limit(&config.estimation, remaining_fraction)  # for actions of the magnitude 1
    cdef double growth_weight = max(0, min(1 - noise_cost / config.max_noise_cost, 1))
    cdef double early_weight = power(remaining_fraction, config.min_std_power)
    cdef const float* log_stds = get_log_std_tensor(&fit.network).value.data
    cdef double std, max_std, step_scale, weight
    cdef Py_ssize_t j
    for j in range(fit.layout.mean_count):
        std = power(2, log_stds[j] / scalar_log(2))
        max_std = std_limit * measure_action_magnitude(
            <float*>fit.rollout.actions.data + fit.layout.component_indices[fit.layout.group_count + j],
            fit.rollout.action_size, fit.weights, fit.rollout.count, fit.layout.bounds + 2 * j, &config.estimation,
        )
        step_scale = max(min(std, max_std) / std_limit, min(std / (config.min_std_ratio * std_limit), 1))
        weight = max(
            growth_weight * (std < config.min_std_ratio * max_std),
            early_weight * (std < config.min_std_ratio * std_limit),
        )
        fit.chunk.output_scales[j] = OutputScale(
            low=fit.layout.bounds[2 * j],
            high=fit.layout.bounds[2 * j + 1],
            max_log_std=scalar_log(max_std),
            step_scale=step_scale,
            bound_penalty=config.bound_penalty / (std * std),
            entropy_coefficient=fit.chunk.entropy_coefficient + weight * config.min_std_entropy,
        )


cdef void scale_head_gradient(Fit* fit) noexcept nogil:
    """Multiply each Gaussian mean's part of θ's gradient by its `step_scale`."""
    cdef FloatMatrix gradient = fit.network.tensors[fit.network.layer_count].gradient
    cdef Py_ssize_t j, row, output
    cdef float step_scale
    for j in range(fit.layout.mean_count):
        output = fit.network.outputs.rows - fit.layout.mean_count + j
        step_scale = fit.chunk.output_scales[j].step_scale
        if step_scale == 1:
            continue
        if fit.network.layer_count:
            scale_row(gradient, output, step_scale)
        else:
            for row in range(gradient.rows):
                get_row(gradient, row)[output] *= step_scale


cdef void limit_stds(Fit* fit) noexcept nogil:
    cdef float* log_stds = get_log_std_tensor(&fit.network).value.data
    cdef Py_ssize_t j
    for j in range(fit.layout.mean_count):
        log_stds[j] = max(fit.config.min_log_std, min(log_stds[j], fit.chunk.output_scales[j].max_log_std))
