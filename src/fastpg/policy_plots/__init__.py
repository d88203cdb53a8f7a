"""Plots of a policy's action against one or two of its inputs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
lazy from numpy.typing import ArrayLike

from .._utils import validation
from .._utils.figures import create_panels, escape_math, finalize_layout, grow_figure_for_colorbar
from ..policies import Policy, StateActionSoftmax, as_policy
from . import drawing
from .components import Component, select_component
from .inputs import Input, ObservationSample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["plot_policy"]

_MAX_CATEGORY_COUNT = 8  # A discrete action with more values is drawn as a quantity.
_PROBABILITY_LIMITS = -0.04, 1.04
_NOTE = "other inputs as observed"


def plot_policy(
    policy: Policy,
    observations: object,
    x: str | int,
    y: str | int | None = None,
    *,
    component: str | int = 0,
    mask: ArrayLike | None = None,
    action_names: Sequence[str] | None = None,
    ax: "Axes | None" = None,  # noqa: UP037 (inspect.signature would evaluate the name)
) -> "Axes":  # noqa: UP037
    """Plot a policy's action against one or two of its inputs.

    The policy is evaluated at `observations`, and the results are grouped into bins of `x` and `y`. The other inputs
    keep their observed values, so the plot shows only situations that occur, and leaves the rest blank. Extreme
    outliers of `x` and `y` count toward the outermost bins.

    - A discrete action is drawn as the mean probability of each value against `x`, or as the most frequent greedy
      action in each cell of `x` and `y`.
    - A continuous action is drawn as the median greedy action against `x`, with a band from the 5th to the 95th
      percentile, or as the mean greedy action in each cell. So is a discrete action with more than 8 values, unless
      it has `action_names`.
    - For a `StateActionSoftmax`, `x` and `y` are inputs of a candidate, and the plot shows the mean probability with
      which an allowed candidate is selected.

    Parameters
    ----------
    policy : Policy
        Policy to plot.
    observations : array_like, pandas.DataFrame, Episode, list of Episode or Run
        A batch of observations, or recorded episodes, such as the result of ``evaluate(..., record=True)``. From more
        than 50,000 observations, a fixed random sample of that size is used.
    x : str or int
        Input on the horizontal axis. It is one of `policy.observation_names`, a key of a `Dict` observation, any
        numeric column of the DataFrame, or an index into the flattened observation.
    y : str or int, optional
        Input on the vertical axis. By default that axis shows the action.
    component : str or int, default=0
        Component to show if an action has several: an index into the flattened action, or a key of a `Dict` action.
        A part with several values has the names "key[0]", "key[1]" and so on.
    mask : array_like of bool, optional
        True for each allowed action: one mask, or one for each observation. By default the recorded masks apply, or
        else those that `Policy.act` uses.
    action_names : sequence of str, optional
        Name of each value of a discrete component, for the legend.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.

    Raises
    ------
    TypeError, ValueError
        If an argument is invalid, a name is unknown, or the policy requires masks and has none.
    ImportError
        If Matplotlib is not installed.

    Examples
    --------
    >>> policy = fastpg.LinearSoftmax(2, 2, theta=[[-1.0, 1.0], [0.5, -0.5]])
    >>> policy.observation_names = ["price", "charge"]
    >>> observations = np.random.default_rng(0).normal(size=(1000, 2))
    >>> plot_policy(policy, observations, "price", action_names=["buy", "sell"]).get_xlabel()
    'price'
    """
    policy = as_policy(policy)
    sample = ObservationSample(policy, observations, mask)
    inputs = [sample.select_input("x", x), *([] if y is None else [sample.select_input("y", y)])]
    if y is not None and inputs[0].label == inputs[1].label:
        raise ValueError(f"x and y must be different inputs; got {inputs[0].label!r} for both")
    owns_figure = ax is None
    if isinstance(policy, StateActionSoftmax):
        if component != 0 or action_names is not None:
            raise ValueError("component and action_names do not apply to the candidates of a StateActionSoftmax")
        probabilities = policy.probabilities(sample.observations, sample.masks)[sample.masks]
        ax = ax or create_panels()[0]
        legend_title = _draw_candidates(ax, inputs, probabilities)
    else:
        actions = policy.act(sample.observations, sample.masks, greedy=True)
        selected, columns = select_component(policy, actions, component)
        labels = _list_choice_labels(selected, action_names)
        ax = ax or create_panels()[0]
        if not labels:
            legend_title = _draw_quantity(ax, inputs, selected)
        elif y is None:
            probabilities = policy.probabilities(sample.observations, sample.masks)[..., columns]
            drawing.draw_mean_curves(ax, inputs[0].values, probabilities.reshape(-1, len(labels)), labels)
            ax.set(ylabel="mean probability", ylim=_PROBABILITY_LIMITS)
            legend_title = f"{selected.name}; {_NOTE}"
        else:
            indices = selected.values.astype(np.int64) - selected.choices.start
            drawing.draw_mode_grid(ax, inputs[0].values, inputs[1].values, indices, labels)
            legend_title = f"most frequent greedy {selected.name};\n{_NOTE}"
    for axis, (label, values) in zip((ax.xaxis, ax.yaxis), inputs, strict=False):
        axis.set_label_text(escape_math(label))
        drawing.use_integer_ticks(axis, values)
    has_colorbar = not legend_title
    if owns_figure and has_colorbar:
        grow_figure_for_colorbar(ax)
    finalize_layout(ax, escape_math(legend_title), owns_figure and not has_colorbar)
    return ax


def _list_choice_labels(component: Component, action_names: Sequence[str] | None) -> list[str]:
    """Return the legend label of each value of `component`, or no labels if it is drawn as a quantity."""
    if action_names is None:
        return list(map(str, component.choices)) if len(component.choices) <= _MAX_CATEGORY_COUNT else []
    if not component.choices:
        raise ValueError(f"action_names requires a discrete component, but {component.name!r} is continuous")
    return list(map(escape_math, validation.validate_names("action_names", action_names, len(component.choices))))


def _draw_quantity(ax: Axes, inputs: list[Input], component: Component) -> str:
    """Draw the greedy values of `component`, and return the title of the legend."""
    label = escape_math(f"greedy {component.name}")
    if len(inputs) == 2:
        drawing.draw_mean_grid(ax, inputs[0].values, inputs[1].values, component.values, f"mean {label};\n{_NOTE}")
        return ""
    drawing.draw_median_curve(ax, inputs[0].values, component.values)
    ax.set_ylabel(label)
    if component.choices:
        drawing.use_integer_ticks(ax.yaxis, component.values)
    return _NOTE


def _draw_candidates(ax: Axes, inputs: list[Input], probabilities: validation.FloatArray) -> str:
    """Draw the probability of selecting each candidate, and return the title of the legend."""
    if len(inputs) == 2:
        label = f"mean probability of selection;\n{_NOTE}"
        drawing.draw_mean_grid(ax, inputs[0].values, inputs[1].values, probabilities, label)
        return ""
    drawing.draw_mean_curves(ax, inputs[0].values, probabilities[:, None], ["mean over candidates"])
    ax.set_ylabel("probability of selection")
    return _NOTE
