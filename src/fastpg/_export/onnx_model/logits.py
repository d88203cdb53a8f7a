"""Nodes that multiply the features by θ, which gives the logits and the means.

The arithmetic is float64, except in the layers of an `MLP`, as in the kernel. No MatMul is next to a multiplication by
a scalar, because ONNX Runtime may fuse the two and round the scalar to float32.
"""

import functools
import math

import numpy as np

from ..._utils.validation import FloatArray
from ...features import MLP, Fourier, Hinges, Kind, Polynomial, RadialBasis, Raw, Tiles
from ...features.mlp import MAX_NORMALIZED_INPUT
from ..feature_maps import MAX_HINGE_INPUT, ExportableMap, iterate_feature_maps
from ..policy_spec import PolicySpec
from .graph import GraphBuilder, Tensor


def add_logits(graph: GraphBuilder, policy: PolicySpec, encoded: Tensor) -> Tensor:
    """Return the logits and the means, with shape (batch, output count)."""
    if policy.kind == Kind.TABULAR:
        return graph.add_node("Gather", policy.theta, encoded)
    if policy.kind == Kind.CANDIDATES:
        return _add_candidate_logits(graph, policy, encoded)
    assert policy.features is not None
    terms = [
        _add_product(graph, feature_map, encoded, policy.theta[first_row : first_row + feature_map.n_features])
        for feature_map, first_row in iterate_feature_maps(policy.features)
    ]
    return functools.reduce(functools.partial(graph.add_node, "Add"), terms)


def _add_candidate_logits(graph: GraphBuilder, policy: PolicySpec, vectors: Tensor) -> Tensor:
    features = graph.add_node("Reshape", vectors, [-1, policy.space.shape[1]])
    theta = policy.theta
    if policy.features:
        assert isinstance(policy.features, MLP)
        features = _add_hidden_layers(graph, policy.features, features)
        theta = theta[:-1]  # the bias is the same for every candidate, so it does not affect the softmax
    # CumSum adds in a fixed order. MatMul and ReduceSum do not, so identical candidates would not always tie.
    logits = graph.select_columns(graph.add_node("CumSum", graph.add_node("Mul", features, theta), 1), -1)
    return graph.add_node("Reshape", logits, [-1, policy.space.shape[0]])


def _add_product(graph: GraphBuilder, features: ExportableMap, x: Tensor, theta: FloatArray) -> Tensor:
    """Return features(x)·θ for the inputs `x`, whose shape is (batch, n_inputs)."""
    match features:
        case Raw():
            center, factor, _ = features.get_kernel_parameters()[0][:, : features.n_inputs]
            centered = graph.add_node("Sub", x, center) if center.any() else x
            product = graph.add_node("MatMul", centered, factor[:, None] * theta[: features.n_inputs])
            return graph.add_node("Add", product, theta[-1]) if len(theta) > features.n_inputs else product
        case Tiles():
            active_rows = graph.add_node("Gather", theta, _add_tile_indices(graph, features, x))
            return graph.add_node("ReduceSum", active_rows, [1], keepdims=0)
        case Fourier():
            return graph.add_node("MatMul", _add_cosines(graph, features, x), theta)
        case RadialBasis():
            return graph.add_node("MatMul", _add_radial_features(graph, features, x), theta)
        case Polynomial():
            return graph.add_node("MatMul", _add_monomials(graph, features, x), theta)
        case MLP():
            return _add_affine_map(graph, _add_hidden_layers(graph, features, x), theta[:-1], theta[-1])
        case Hinges():
            return _add_hinge_product(graph, features, x, theta)


def _add_affine_map(graph: GraphBuilder, x: Tensor, weights: FloatArray, biases: FloatArray) -> Tensor:
    return graph.add_node("Add", graph.add_node("MatMul", x, weights), biases)


def _add_normalization(graph: GraphBuilder, x: Tensor, origin: FloatArray, factor: FloatArray) -> Tensor:
    return graph.add_node("Mul", graph.add_node("Sub", x, origin), factor)


def _add_tile_indices(graph: GraphBuilder, tiles: Tiles, x: Tensor) -> Tensor:
    """Return the index of the active tile in each tiling, with shape (batch, tilings)."""
    scaled = _add_normalization(graph, x, tiles.low, tiles.side / (tiles.high - tiles.low))
    positions = graph.add_node("Unsqueeze", graph.add_node("Clip", scaled, 0.0, tiles.max_coordinate), [2])
    cells = graph.cast(graph.add_node("Add", positions, tiles.tiling_offsets), np.int64)  # (batch, inputs, tilings)
    strides = tiles.tiles_per_side ** np.arange(tiles.n_inputs, -1, -1)  # of a tiling, and then of each input
    indices = graph.add_node("ReduceSum", graph.add_node("Mul", cells, strides[1:, None]), [1], keepdims=0)
    return graph.add_node("Add", indices, strides[0] * np.arange(tiles.tilings))


def _add_cosines(graph: GraphBuilder, fourier: Fourier, x: Tensor) -> Tensor:
    scaled = _add_normalization(graph, x, fourier.low, 1 / (fourier.high - fourier.low))
    base = fourier.order + 1
    frequencies = np.arange(fourier.n_features) // base ** np.arange(fourier.n_inputs)[::-1, None] % base
    # cos(a) = sin(a + π/2). Older releases of ONNX Runtime have a float64 Sin, but no float64 Cos.
    reduced = graph.add_node("Mod", scaled, 2.0, fmod=1)
    return graph.add_node("Sin", _add_affine_map(graph, reduced, np.pi * frequencies, np.array([np.pi / 2])))


def _add_radial_features(graph: GraphBuilder, basis: RadialBasis, x: Tensor) -> Tensor:
    factor = np.ones(basis.n_inputs) / basis.width
    distances = _add_normalization(graph, graph.add_node("Unsqueeze", x, [1]), basis.centers, factor)
    squares = graph.add_node("ReduceSum", graph.add_node("Mul", distances, distances), [2], keepdims=0)
    return graph.add_node("Exp", graph.add_node("Mul", squares, -0.5))


def _add_monomials(graph: GraphBuilder, polynomial: Polynomial, x: Tensor) -> Tensor:
    """Compute the monomials of each degree, each of which is an input times a monomial of the previous degree."""
    parents, inputs = polynomial.get_kernel_parameters()[1].T
    monomials = [graph.add_node("Pow", graph.select_columns(x, [0]), 0.0)]
    previous_start, start = 0, 1
    for degree in range(1, polynomial.degree + 1):
        end = math.comb(polynomial.n_inputs + degree, degree)
        factors = graph.select_columns(monomials[-1], parents[start:end] - previous_start)
        monomials.append(graph.add_node("Mul", factors, graph.select_columns(x, inputs[start:end])))
        previous_start, start = start, end
    return graph.concatenate_columns(monomials)


def _add_hidden_layers(graph: GraphBuilder, mlp: MLP, x: Tensor) -> Tensor:
    """Return the activations of the last hidden layer, as float64."""
    mlp.validate_parameter_arrays()
    normalized = graph.add_node("Div", graph.add_node("Sub", x, mlp.center), mlp.scale)
    clipped = graph.add_node("Clip", normalized, -MAX_NORMALIZED_INPUT, MAX_NORMALIZED_INPUT)
    activations = graph.cast(clipped, np.float32)
    for weights, biases in zip(mlp.weights, mlp.biases, strict=True):
        activations = graph.add_node("Relu", _add_affine_map(graph, activations, weights, biases))
    return graph.cast(activations, np.float64)


def _add_hinge_product(graph: GraphBuilder, hinges: Hinges, x: Tensor, theta: FloatArray) -> Tensor:
    normalized = _add_normalization(graph, x, hinges.center, 1 / hinges.scale)
    z = graph.add_node("Clip", normalized, -MAX_HINGE_INPUT, MAX_HINGE_INPUT)
    weights = hinges.hinge_weights
    activations = graph.add_node("Max", _add_affine_map(graph, z, weights[:, 1:].T, weights[:, 0]), 0.0)
    product = _add_affine_map(graph, activations, theta[: hinges.count], theta[-1])
    if not hinges.linear:
        return product
    linear_weights = theta[hinges.count : -1] / math.sqrt(hinges.n_inputs)
    return graph.add_node("Add", product, graph.add_node("MatMul", z, linear_weights))
