"""Layout of plots for one column of a paper: figure size, line styles, tick labels and legends."""

import itertools
import textwrap
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .extras import import_optional

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.legend import Legend
    from matplotlib.lines import Line2D
    from numpy.typing import ArrayLike

# In inches:
COLUMN_WIDTH = 3.3
_MAIN_PANEL_HEIGHT = 2.2
_LOWER_PANEL_HEIGHT = 1.0
_COLORBAR_HEIGHT = 0.7
_LEGEND_GAP = 0.07  # between the label of the x axis and the legend

# In points:
_FONT_SIZE = 8
_MIN_FONT_SIZE = 7
_LINE_WIDTH = 1.2
_MARKER_SIZE = 5
_MARKER_EDGE_WIDTH = 0.4  # of a white outline, which separates a marker from a noisy line

_GRID_ALPHA = 0.3
_LINE_STYLES = "-", "--", "-."  # ":" is reserved for statistics that exclude failed runs
_MARKERS = "o", "s", "^", "D", "v", "P", "X", "*", "<", ">"  # the count is coprime to that of `_LINE_STYLES`
_MARKERS_PER_CURVE = 6
_MARKER_OFFSET_STEP = 0.382  # 1 − 1/φ spreads the first markers of any number of curves evenly
_MAX_LEGEND_COLUMNS = 4
_WRAP_WIDTHS = range(60, 11, -4)  # characters per line
_COLORBAR_PAD = 0.27  # in axes heights, for the x label, which only a constrained layout avoids by itself
_COLORBAR_LINE_LENGTH = 44
_MAX_COLORBAR_TICK_COUNT = 6
_LAYOUT_PAD = 0.4  # in font sizes

_curves: weakref.WeakSet[Line2D] = weakref.WeakSet()  # the lines that `draw_curve` has created


def create_panels(lower_panel_count: int = 0) -> Sequence[Axes]:
    """Create a figure of one column's width, with a main panel above smaller ones that share its x axis."""
    heights = [_MAIN_PANEL_HEIGHT] + [_LOWER_PANEL_HEIGHT] * lower_panel_count
    _, grid = import_optional("matplotlib.pyplot").subplots(
        len(heights),
        sharex=True,
        squeeze=False,
        height_ratios=heights,
        figsize=(COLUMN_WIDTH, sum(heights)),
        layout="constrained",
    )
    panels: list[Axes] = list(grid[:, 0])
    for panel in panels:
        panel.tick_params(which="both", labelsize=_FONT_SIZE)
        for axis in panel.xaxis, panel.yaxis:
            axis.label.set_fontsize(_FONT_SIZE)
            axis.get_offset_text().set_fontsize(_FONT_SIZE)
    return panels


def count_curves(ax: Axes) -> int:
    """Count the lines that `draw_curve` has added to `ax`."""
    return sum(line in _curves for line in ax.lines)


def draw_curve(ax: Axes, x: ArrayLike, y: ArrayLike, *, marks_every_point: bool = False, **style: Any) -> Line2D:
    """Draw a line whose dashes and marker differ from those of the other curves of `ax`. `style` overrides both."""
    curve_index = count_curves(ax)
    point_count = np.size(x)
    defaults: dict[str, Any] = {
        "linestyle": _LINE_STYLES[curve_index % len(_LINE_STYLES)],
        "linewidth": _LINE_WIDTH,
        "markersize": _MARKER_SIZE,
    }
    style = import_optional("matplotlib.cbook").normalize_kwargs(style, import_optional("matplotlib.lines").Line2D)
    if "marker" not in style and (curve_index or marks_every_point or point_count == 1):
        stride = 1 if marks_every_point else max(point_count // _MARKERS_PER_CURVE, 1)
        offset = int(curve_index * _MARKER_OFFSET_STEP % 1 * stride)
        defaults |= {"marker": _MARKERS[curve_index % len(_MARKERS)], "markevery": (offset, stride)}
        defaults |= {"markeredgecolor": "white", "markeredgewidth": _MARKER_EDGE_WIDTH}
    (line,) = ax.plot(x, y, **(defaults | style))
    _curves.add(line)
    return line


def add_colorbar(ax: Axes, mappable: ScalarMappable, label: str) -> None:
    """Add a color bar below `ax`, in the font size of its x label."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    engine_type = import_optional("matplotlib.layout_engine").ConstrainedLayoutEngine
    options: dict[str, Any] = {} if isinstance(figure.get_layout_engine(), engine_type) else {"pad": _COLORBAR_PAD}
    colorbar = ax.figure.colorbar(mappable, ax=ax, location="bottom", aspect=30, **options)
    font_size = ax.xaxis.label.get_fontsize()
    colorbar.set_label(
        "\n".join(_wrap_text(line, _COLORBAR_LINE_LENGTH) for line in label.splitlines()), size=font_size
    )
    colorbar.ax.tick_params(labelsize=font_size)
    colorbar.ax.xaxis.get_offset_text().set_fontsize(font_size)
    colorbar.locator = import_optional("matplotlib.ticker").MaxNLocator(_MAX_COLORBAR_TICK_COUNT - 1)


def grow_figure_for_colorbar(ax: Axes) -> None:
    """Increase the height of the figure of `ax` by that of a color bar with its label."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    figure.set_figheight(figure.get_figheight() + _COLORBAR_HEIGHT)


def format_count_axis(ax: Axes) -> None:
    """Start the x axis at 0, and give it short tick labels for counts, such as "200k" and "1.5M"."""
    if ax.get_xscale() != "linear":
        return
    ticker = import_optional("matplotlib.ticker")
    ax.update_datalim([(0, 0)], updatey=False)
    ax.autoscale_view()
    ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))


def escape_math(text: str) -> str:
    """Return `text` in a form that Matplotlib shows literally, instead of as a formula between dollar signs."""
    return text.replace("$", r"\$") if text.count("$") > 1 else text


@np.errstate(over="ignore")  # in the margins of a logarithmic axis that reaches the largest float
def finalize_layout(ax: Axes, legend_title: str | None, owns_figure: bool) -> None:
    """Add a grid and a legend below `ax`, where it cannot cover data, and make all labels fit in the figure.

    If `owns_figure` is true, the figure grows by the height of the legend. Otherwise the axes shrink.
    """
    figure = ax.get_figure(root=True)
    assert figure is not None
    previous_legend = ax.get_legend()
    if previous_legend is not None:
        legend_title = legend_title or previous_legend.get_title().get_text().replace("\n", " ")
        previous_legend.remove()
    for panel in figure.axes if owns_figure else [ax]:
        panel.grid(alpha=_GRID_ALPHA)
    _fit_axes(ax)
    _rotate_colliding_ticks(ax)
    if handles := _list_legend_handles(ax):
        legend = _add_legend(ax, handles, legend_title or "")
        if owns_figure:
            figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)
        _fit_axes(ax)
    if _wrap_y_label(ax):
        _fit_axes(ax)


def _list_legend_handles(ax: Axes) -> list[Artist]:
    """Return the labeled artists of `ax`, including curves whose label starts with "_", which Matplotlib omits."""
    handles = ax.get_legend_handles_labels()[0]
    lines = [
        line
        for line in ax.lines
        if line in handles or (line in _curves and not str(line.get_label()).startswith("_child"))
    ]
    return [*lines, *(handle for handle in handles if handle not in lines)]


def _add_legend(ax: Axes, handles: Sequence[Artist], title: str) -> Legend:
    """Add the legend with the most columns, and then the longest lines, that fits below `ax` and its y label."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    transforms = import_optional("matplotlib.transforms")
    axes_box = ax.get_window_extent()
    x_axis_box = ax.xaxis.get_tightbbox() or axes_box
    y_axis_box = ax.yaxis.get_tightbbox() or axes_box
    max_width = axes_box.x1 - min(y_axis_box.x0, axes_box.x0)
    offset = max(axes_box.y0 - x_axis_box.y0, 0) / figure.dpi + _LEGEND_GAP
    anchor_transform = ax.transAxes + transforms.ScaledTranslation(0, -offset, figure.dpi_scale_trans)
    is_narrow = max_width <= COLUMN_WIDTH * figure.dpi
    font_size = _MIN_FONT_SIZE if is_narrow else "small"
    labels = [str(handle.get_label()) for handle in handles]

    def create_legend(column_count: int, line_length: int | None, is_centered: bool) -> Legend:
        return ax.legend(
            handles,
            [_wrap_text(label, line_length) for label in labels],
            title=_wrap_text(title, line_length),
            ncols=column_count,
            loc="upper center" if is_centered else "upper right",
            bbox_to_anchor=(0.5 if is_centered else 1, 0),
            bbox_transform=anchor_transform,
            fontsize=font_size,
            title_fontsize=font_size,
            frameon=False,
            borderaxespad=0,
            borderpad=0,
            columnspacing=1,
            handlelength=3,
            handletextpad=0.5,
            labelspacing=0.25,
        )

    layouts: list[tuple[int, int | None]] = [(n, None) for n in range(min(len(handles), _MAX_LEGEND_COLUMNS), 0, -1)]
    layouts += [(1, line_length) for line_length in _WRAP_WIDTHS]
    for layout in layouts:
        width = create_legend(*layout, True).get_window_extent().width
        if width <= max_width:
            break
    return create_legend(*layout, width <= axes_box.width)


def _wrap_text(text: str, line_length: int | None) -> str:
    """Break `text` into lines, unless it may contain a formula."""
    return text if line_length is None or text.count("$") > 1 else textwrap.fill(text, line_length)


def _wrap_y_label(ax: Axes) -> bool:
    """Break the y label into lines no longer than the axes, first at its parenthesis. Return whether it changed."""
    label = ax.yaxis.label
    text = label.get_text()
    paragraphs = text.replace(" (", "\n(").splitlines()
    for font_size, line_length in itertools.product([label.get_fontsize(), _MIN_FONT_SIZE], _WRAP_WIDTHS):
        if label.get_window_extent().height <= ax.get_window_extent().height:
            break
        label.set_fontsize(font_size)
        label.set_text("\n".join(_wrap_text(paragraph, line_length) for paragraph in paragraphs))
    return label.get_text() != text


def _rotate_colliding_ticks(ax: Axes) -> None:
    labels = [label for label in ax.get_xticklabels() if label.get_text()]
    boxes = [label.get_window_extent() for label in labels]
    if any(box.overlaps(next_box) for box, next_box in itertools.pairwise(boxes)):
        ax.tick_params(axis="x", labelrotation=90)


def _fit_axes(ax: Axes) -> None:
    """Run the figure's layout engine. Without one, move the axes only if a label is clipped or covers other axes."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    engines = import_optional("matplotlib.layout_engine")
    engine = figure.get_layout_engine()
    if isinstance(engine, engines.ConstrainedLayoutEngine | engines.TightLayoutEngine):
        engine.execute(figure)
        return
    box = ax.get_tightbbox()
    assert box is not None
    overflow = [max(-box.x0, 0), max(-box.y0, 0), max(box.x1 - figure.bbox.x1, 0), max(box.y1 - figure.bbox.y1, 0)]
    legend = ax.get_legend()
    covers_other_axes = legend is not None and any(
        legend.get_window_extent().overlaps(other.get_window_extent()) for other in figure.axes
    )
    if not (any(overflow) or covers_other_axes):
        return
    if all(other.get_subplotspec() for other in figure.axes):
        engines.TightLayoutEngine(pad=_LAYOUT_PAD).execute(figure)
    elif ax in figure.axes:
        left, bottom, right, top = overflow
        axes_box = ax.get_window_extent()
        if left + right < axes_box.width and bottom + top < axes_box.height:
            corners = axes_box.get_points() + np.array([[left, bottom], [-right, -top]])
            ax.set_position(type(box)(corners).transformed(figure.transFigure.inverted()))
