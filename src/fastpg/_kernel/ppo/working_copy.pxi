# An update trains a working copy of each network, and stores it only if it ends with finite values. So an update that
# fails or is interrupted changes nothing. Loading also adapts the copy to the new normalization of its inputs.
from libc.math cimport fabs, sqrt
from libc.string cimport memcpy

from fastpg._kernel.ppo.state cimport BasisState, NetworkState, OptimizerState


cdef void allocate_basis(Basis* basis, const BasisState* state, Py_ssize_t size, Arena* arena) noexcept nogil:
    basis.covariance.data = NULL
    if state.covariance != NULL:
        basis.covariance = allocate_matrix(arena, size, size)
        basis.eigenvectors = allocate_vector_rows(arena, size, size)
        basis.transposed = allocate_matrix(arena, size, size)
        basis.scratch = allocate_matrix(arena, size, size)


cdef void allocate_tensor(
    Tensor* tensor, const OptimizerState* state, Py_ssize_t rows, Py_ssize_t columns, Arena* arena
) noexcept nogil:
    tensor.value = allocate_matrix(arena, rows, columns)
    tensor.gradient = allocate_vector_rows(arena, rows, columns)  # `rotate_matrix` swaps these with `scratch`
    tensor.first_moment = allocate_vector_rows(arena, rows, columns)
    tensor.second_moment = allocate_vector_rows(arena, rows, columns)
    if state.left.covariance != NULL or state.right.covariance != NULL:
        tensor.scratch = allocate_vector_rows(arena, rows, columns)
    allocate_basis(&tensor.left, &state.left, rows, arena)
    allocate_basis(&tensor.right, &state.right, columns, arena)


cdef inline Tensor* get_log_std_tensor(Network* network) noexcept nogil:
    """Return the tensor of ln σ, which has no columns in a network without Gaussian outputs."""
    return &network.tensors[network.layer_count + 1]


cdef void allocate_network(
    Network* network, const NetworkState* state, const Inputs* inputs, Py_ssize_t mean_count, Py_ssize_t chunk_rows,
    Arena* arena,
) noexcept nogil:
    cdef Py_ssize_t previous_size = inputs.active_count
    cdef Py_ssize_t output_count = state.output_count
    cdef Py_ssize_t size
    cdef int layer_count = state.layers.count
    cdef int i
    chunk_rows = round_up_to_vector(chunk_rows)
    network.inputs = inputs
    network.layer_count = layer_count
    network.tensor_count = layer_count + 1 + (mean_count > 0)
    network.rows = <int64_t*>allocate_array(arena, chunk_rows, sizeof(int64_t))
    network.dense_inputs = allocate_matrix(arena, chunk_rows, inputs.dense.columns)
    network.outputs = allocate_matrix(arena, output_count, chunk_rows)
    for i in range(max(layer_count, 1)):
        size = state.layers.weights[i].columns if layer_count else output_count
        allocate_tensor(&network.tensors[i], &state.optimizers[i], previous_size + (layer_count > 0), size, arena)
        network.activations[i] = allocate_matrix(arena, chunk_rows, size)
        network.activation_gradients[i] = allocate_matrix(arena, chunk_rows, size)
        if i:
            network.transposed_weights[i] = allocate_matrix(arena, size, previous_size)
        previous_size = size
    if layer_count:
        allocate_tensor(&network.tensors[layer_count], &state.optimizers[layer_count], output_count, size + 1, arena)
    if mean_count:
        allocate_tensor(get_log_std_tensor(network), &state.optimizers[layer_count + 1], 1, mean_count, arena)


cdef void transfer_rows(
    FloatMatrix working, float* stored, Py_ssize_t stride, const Inputs* inputs, bint is_store
) noexcept nogil:
    """Copy to or from a stored matrix. With `inputs`, the working rows are the active inputs and then any bias."""
    cdef Py_ssize_t size = working.columns * sizeof(float)
    cdef Py_ssize_t row, stored_row
    for row in range(working.rows):
        stored_row = row
        if inputs != NULL:
            stored_row = inputs.columns[row] if row < inputs.active_count else inputs.table.width
        if is_store:
            memcpy(stored + stored_row * stride, get_row(working, row), size)
        else:
            memcpy(get_row(working, row), stored + stored_row * stride, size)


cdef void transfer_basis(Basis* basis, const BasisState* state, bint is_store) noexcept nogil:
    if state.covariance != NULL:
        transfer_rows(basis.covariance, state.covariance, basis.covariance.columns, NULL, is_store)
        transfer_rows(basis.eigenvectors, state.eigenvectors, basis.covariance.columns, NULL, is_store)
        if not is_store:
            copy_matrix(view_transposed(basis.eigenvectors), basis.transposed)


cdef void transfer_layers_and_optimizers(Network* network, const NetworkState* state, bint is_store) noexcept nogil:
    cdef const OptimizerState* optimizer
    cdef const Inputs* inputs
    cdef Tensor* tensor
    cdef FloatMatrix weights
    cdef int i
    for i in range(network.tensor_count):
        tensor = &network.tensors[i]
        optimizer = &state.optimizers[i]
        inputs = <const Inputs*>NULL if i else network.inputs
        if i < network.layer_count:
            weights = state.layers.weights[i]
            transfer_rows(tensor.value, weights.data, weights.row_stride, inputs, is_store)
        transfer_rows(tensor.first_moment, optimizer.first_moment, tensor.value.columns, inputs, is_store)
        transfer_rows(tensor.second_moment, optimizer.second_moment, tensor.value.columns, inputs, is_store)
        transfer_basis(&tensor.left, &optimizer.left, is_store)
        transfer_basis(&tensor.right, &optimizer.right, is_store)
        if is_store:
            optimizer.gradient_power[0] = tensor.gradient_power
        else:
            tensor.gradient_power = optimizer.gradient_power[0]


cdef inline void transfer_weight(
    float* working, double* stored, double shift, double scale, bint is_store
) noexcept nogil:
    if is_store:
        stored[0] = working[0] * scale + shift
    else:
        working[0] = (stored[0] - shift) / scale


cdef void transfer_theta(
    Network* network, const NetworkState* state, double output_mean, double output_std, bint is_store
) noexcept nogil:
    """Copy θ to or from the working copy, where stored outputs = `output_mean` + `output_std`·working outputs.

    `output_mean` is added to the bias. The only linear network with a nonzero mean is a table, where it is added to
    every row.
    """
    cdef const Inputs* inputs = network.inputs
    cdef FloatMatrix theta = network.tensors[network.layer_count].value
    cdef Py_ssize_t output_count = state.output_count
    cdef Py_ssize_t row, output
    cdef Py_ssize_t feature_count = theta.columns if network.layer_count else inputs.table.width
    if network.layer_count:
        for row in range(feature_count):
            for output in range(output_count):
                transfer_weight(
                    get_row(theta, output) + row, state.theta + row * output_count + output,
                    output_mean if row == feature_count - 1 else 0, output_std, is_store,
                )
    else:
        for row in range(theta.rows):
            for output in range(output_count):
                transfer_weight(
                    get_row(theta, row) + output, state.theta + inputs.columns[row] * output_count + output,
                    output_mean, output_std / inputs.scale[row], is_store,
                )
    cdef FloatMatrix log_stds = get_log_std_tensor(network).value
    cdef Py_ssize_t log_std_offset = (feature_count + 1) * output_count - log_stds.columns  # they are θ's last values
    for output in range(log_stds.columns):
        transfer_weight(log_stds.data + output, state.theta + log_std_offset + output, 0, 1, is_store)


cdef bint is_untrained(const Network* network, const Layers* normalization) noexcept nogil:
    """Return whether the head's weights are all zero and the active inputs have never been normalized."""
    cdef const Inputs* inputs = network.inputs
    cdef FloatMatrix head = network.tensors[network.layer_count].value
    cdef Py_ssize_t row, unit
    for row in range(head.rows):
        for unit in range(head.columns - 1):
            if get_row(head, row)[unit] != 0:
                return False
    for row in range(inputs.active_count):
        if normalization.center[inputs.columns[row]] != 0 or normalization.scale[inputs.columns[row]] != 1:
            return False
    return True


cdef inline void scale_row(FloatMatrix matrix, Py_ssize_t row, double factor) noexcept nogil:
    cdef Py_ssize_t column
    for column in range(matrix.columns):
        get_row(matrix, row)[column] *= factor


cdef void calibrate_first_layer(Network* network) noexcept nogil:
    """Scale initial weights, whose variance assumes that every input has a mean square of 1, to the actual inputs."""
    cdef const Inputs* inputs = network.inputs
    cdef Py_ssize_t row
    cdef double total = 0
    for row in range(inputs.table.row_count):
        total += min(compute_squared_length(inputs, row), 2 * inputs.active_count)  # the cap limits outliers
    cdef double factor = sqrt(inputs.table.width / max(total / inputs.table.row_count, 1))
    for row in range(inputs.active_count):
        scale_row(network.tensors[0].value, row, factor)


cdef void adapt_first_layer(Network* network, const Layers* normalization, double max_growth) noexcept nogil:
    """Adjust the first layer to the inputs' new center and scale, preserving its outputs under `normalization`.

    A scale grows by more than `max_growth` only when its input first varies. Its weights are then still untrained, and
    are not adjusted.
    """
    cdef const Inputs* inputs = network.inputs
    cdef FloatMatrix layer = network.tensors[0].value
    cdef Py_ssize_t row
    cdef double old_scale, shift, growth
    for row in range(inputs.active_count):
        old_scale = normalization.scale[inputs.columns[row]]
        shift = (inputs.center[row] - normalization.center[inputs.columns[row]]) / old_scale
        growth = inputs.scale[row] / old_scale
        if (shift != 0 or growth != 1) and max(growth, fabs(shift)) <= max_growth:
            add_scaled_vector(get_bias(layer), get_row(layer, row), shift, layer.columns)
            scale_row(layer, row, growth)


cdef void load_network(
    Network* network, const NetworkState* state, double output_mean, double output_std, double max_growth
) noexcept nogil:
    transfer_layers_and_optimizers(network, state, False)
    transfer_theta(network, state, output_mean, output_std, False)
    if network.layer_count == 0:
        return
    if max_growth == INFINITY and is_untrained(network, &state.layers):
        calibrate_first_layer(network)
    else:
        adapt_first_layer(network, &state.layers, max_growth)


cdef void store_network(Network* network, NetworkState* state, double output_mean, double output_std) noexcept nogil:
    cdef const Inputs* inputs = network.inputs
    cdef Py_ssize_t k
    transfer_layers_and_optimizers(network, state, True)
    transfer_theta(network, state, output_mean, output_std, True)
    if network.layer_count:
        for k in range(inputs.active_count):
            state.layers.center[inputs.columns[k]] = inputs.center[k]
            state.layers.scale[inputs.columns[k]] = inputs.scale[k]


cdef bint is_matrix_finite(FloatMatrix matrix) noexcept nogil:
    cdef vfloat total = vec_splat(0)
    cdef Py_ssize_t i
    for i from 0 <= i < matrix.rows * matrix.row_stride by VECTOR_WIDTH:
        total = total + vec_load(matrix.data + i) * vec_splat(0)  # which is NaN for NaN and ±∞
    return reduce_sum(total) == 0


cdef bint is_network_finite(const Network* network) noexcept nogil:
    """Check the values and the optimizer's state. A finite `gradient_power` implies finite moments and covariances."""
    cdef Py_ssize_t k
    cdef int i
    for k in range(network.inputs.active_count):
        if not (0 < network.inputs.scale[k] < INFINITY and fabs(network.inputs.center[k]) < INFINITY):
            return False
    for i in range(network.tensor_count):
        if not (is_matrix_finite(network.tensors[i].value) and network.tensors[i].gradient_power < INFINITY):
            return False
    return True
