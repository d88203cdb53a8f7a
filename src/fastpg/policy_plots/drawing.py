"""Binning and drawing for policy plots. The `draw_*` functions leave the layout to their caller."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._utils.extras import import_optional
from .._utils.figures import add_colorbar, draw_curve
from .._utils.validation import FloatArray, IntArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

CURVE_BIN_COUNT = 40
GRID_BIN_COUNT = 20  # along each axis
BAND_PERCENTILES = 5, 95

_MIN_BIN_COUNT = 5
_POINTS_PER_BIN = 10  # the mean below which a curve has fewer bins
_MAX_LEVEL_COUNT = 64  # An input with at most this many distinct values is not binned.
_MAX_REGULAR_LEVEL_COUNT = 256  # the same limit for a curve whose values are evenly spaced
_CENTRAL_PERCENTILES = 1, 99
_MAX_RANGE_RATIO = 3  # of the whole range to the range between those percentiles
_MAX_MARKED_POINT_COUNT = 12
_BAND_ALPHA = 0.2
_GRID_WIDTH = 90  # in points, which the markers of one row share
_MAX_MARKER_SIZE = 8


class Bins(NamedTuple):
    """A partition of an input's range."""

    indices: IntArray  # the bin of each point
    centers: FloatArray
    edges: FloatArray


def compute_bins(values: FloatArray, bin_count: int, max_level_count: int = _MAX_LEVEL_COUNT) -> Bins:
    """Give each distinct value a bin if there are few, and otherwise divide the range into bins of equal width.

    Extreme outliers, such as price spikes, join the outermost bins, so that the other values do not all share one.
    """
    levels, indices = np.unique(values, return_inverse=True)
    is_integer = np.array_equal(levels, levels.round())
    if len(levels) <= max(bin_count, max_level_count if is_integer or 2 * len(levels) <= len(values) else 0):
        half_gaps = np.diff(levels) / 2 if len(levels) > 1 else np.array([0.5])
        inner_edges = (levels[1:] + levels[:-1]) / 2
        return Bins(indices, levels, np.r_[levels[0] - half_gaps[0], inner_edges, levels[-1] + half_gaps[-1]])
    low, high = np.percentile(values, _CENTRAL_PERCENTILES)
    has_outliers = 0 < _MAX_RANGE_RATIO * (high - low) < levels[-1] - levels[0]
    edges = np.linspace(*((low, high) if has_outliers else (levels[0], levels[-1])), bin_count + 1)
    return Bins(edges[1:-1].searchsorted(values, "right"), (edges[1:] + edges[:-1]) / 2, edges)


def _group_points(x: FloatArray) -> list[IntArray]:
    """Return the indices of the points in each non-empty bin of a curve."""
    gaps = np.diff(np.unique(x))
    is_regular = 0 < len(gaps) < _MAX_REGULAR_LEVEL_COUNT and np.allclose(gaps / gaps[0], 1, rtol=1e-3)
    bin_count = min(max(len(x) // _POINTS_PER_BIN, _MIN_BIN_COUNT), CURVE_BIN_COUNT)
    bins = compute_bins(x, _MAX_REGULAR_LEVEL_COUNT if is_regular else bin_count)
    order = bins.indices.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(bins.indices[order])) + 1)


def draw_mean_curves(ax: Axes, x: FloatArray, columns: FloatArray, labels: list[str]) -> None:
    """Draw the mean of each of `columns` in each bin of `x`."""
    groups = _group_points(x)
    centers = [np.median(x[group]) for group in groups]
    means = np.array([columns[group].mean(axis=0) for group in groups])
    for curve, label in zip(means.T, labels, strict=True):
        draw_curve(ax, centers, curve, marks_every_point=len(groups) <= _MAX_MARKED_POINT_COUNT, label=label)


def draw_median_curve(ax: Axes, x: FloatArray, values: FloatArray) -> None:
    """Draw the median of `values` in each bin of `x`, with a band between `BAND_PERCENTILES`."""
    groups = _group_points(x)
    centers = [np.median(x[group]) for group in groups]
    low, high, medians = np.transpose([np.percentile(values[group], [*BAND_PERCENTILES, 50]) for group in groups])
    line = draw_curve(ax, centers, medians, marks_every_point=len(groups) <= _MAX_MARKED_POINT_COUNT, label="median")
    label = "percentiles {} to {}".format(*BAND_PERCENTILES)
    ax.fill_between(centers, low, high, color=line.get_color(), alpha=_BAND_ALPHA, linewidth=0, label=label)


def _compute_cells(x: FloatArray, y: FloatArray) -> tuple[Bins, Bins, IntArray]:
    """Return the bins of both axes, and the row-major index of each point's cell."""
    bin_count = int(np.clip(np.sqrt(len(x) / 2), _MIN_BIN_COUNT, GRID_BIN_COUNT))
    x_bins, y_bins = (compute_bins(values, bin_count, _MAX_LEVEL_COUNT // 2) for values in (x, y))
    return x_bins, y_bins, y_bins.indices * len(x_bins.centers) + x_bins.indices


def draw_mode_grid(ax: Axes, x: FloatArray, y: FloatArray, choices: IntArray, labels: list[str]) -> None:
    """Mark each cell that contains points with its most frequent choice, which is an index into `labels`."""
    x_bins, y_bins, cells = _compute_cells(x, y)
    shape = len(y_bins.centers), len(x_bins.centers), len(labels)
    counts = np.bincount(cells * len(labels) + choices, minlength=np.prod(shape)).reshape(shape)
    modes = np.where(counts.any(axis=-1), counts.argmax(axis=-1), -1)
    size = min(_GRID_WIDTH / max(modes.shape), _MAX_MARKER_SIZE)
    for choice, label in enumerate(labels):
        rows, columns = np.nonzero(modes == choice)
        style = {"linestyle": "", "markersize": size, "markeredgewidth": 0, "label": label}
        draw_curve(ax, x_bins.centers[columns], y_bins.centers[rows], marks_every_point=True, **style)


def draw_mean_grid(ax: Axes, x: FloatArray, y: FloatArray, values: FloatArray, label: str) -> None:
    """Color each cell that contains points by the mean of `values`. The colors are ordered by lightness."""
    x_bins, y_bins, cells = _compute_cells(x, y)
    shape = len(y_bins.centers), len(x_bins.centers)
    with np.errstate(invalid="ignore"):  # An empty cell is NaN, which is left blank.
        means = np.bincount(cells, values, np.prod(shape)) / np.bincount(cells, minlength=np.prod(shape))
    add_colorbar(ax, ax.pcolormesh(x_bins.edges, y_bins.edges, means.reshape(shape), cmap="viridis"), label)


def use_integer_ticks(axis: Axis, values: FloatArray) -> None:
    """Restrict the ticks of `axis` to integers, if all `values` are integers."""
    if np.array_equal(values, values.round()):
        locator = import_optional("matplotlib.ticker").MaxNLocator(
            "auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1
        )
        axis.set_major_locator(locator)
