"""The feature maps that can be exported."""

from collections.abc import Iterator

from ..features import MLP, FeatureMap, Fourier, Hinges, Polynomial, RadialBasis, Raw, Stack, Tiles

type ExportableMap = Raw | Tiles | Fourier | RadialBasis | Polynomial | MLP | Hinges

MAX_HINGE_INPUT = 10.0  # the magnitude at which `Hinges` clips a normalized input


def iterate_feature_maps(features: FeatureMap) -> Iterator[tuple[ExportableMap, int]]:
    """Yield each map of a `Stack`, or a single map, with the index of its first row in θ."""
    first_row = 0
    for feature_map in features.maps if isinstance(features, Stack) else [features]:
        if not isinstance(feature_map, Raw | Tiles | Fourier | RadialBasis | Polynomial | MLP | Hinges):
            raise TypeError(
                f"{feature_map!r} cannot be exported, because it is implemented in Python; "
                "compute those features in the observation, or use a map from fastpg.features"
            )
        yield feature_map, first_row
        first_row += feature_map.n_features
