"""`plot_policy`: the plotted values, the accepted observations and the errors."""

import numpy as np
import pytest
from gymnasium import spaces
from scipy.special import expit

import fastpg
from fastpg._spaces import actions as action_spaces
from fastpg._spaces import observations as observation_spaces
from fastpg.policy_plots import plot_policy

pd = pytest.importorskip("pandas")
pytest.importorskip("matplotlib").use("agg")
plt = pytest.importorskip("matplotlib.pyplot")

GRID = np.array([[price, charge] for price in (-2.0, 1, 3) for charge in (0, 1)])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def create_policy(names=("price", "charge")):
    """Return a policy that selects action 1 with probability expit(price − 2·charge)."""
    policy = fastpg.LinearSoftmax(2, 2, theta=[[0, 1], [0, -2]])
    policy.observation_names = names
    return policy


def assert_price_curve(ax):
    prices = np.array([-2, 1, 3])
    expected = np.column_stack([prices, (expit(prices) + expit(prices - 2)) / 2])
    np.testing.assert_allclose(ax.lines[1].get_xydata(), expected)


@pytest.mark.parametrize(
    "observations",
    [
        GRID,
        GRID.tolist(),
        GRID.reshape(2, 3, 2),
        pd.DataFrame({"note": "text", "charge": GRID[:, 1], "price": GRID[:, 0]}, index=range(10, 4, -1)),
        {"charge": GRID[:, 1], "price": GRID[:, 0]},
        [fastpg.Episode(rows, [0] * len(rows), [0] * len(rows)) for rows in (GRID[:2], GRID[2:])],
    ],
)
def test_curve_is_mean_probability(observations):
    assert_price_curve(plot_policy(create_policy(), observations, "price"))


def test_names_from_frame_are_literal_text():
    frame = pd.DataFrame(GRID, columns=[r"$\price$", "charge"])
    ax = plt.subplots()[1]
    assert plot_policy(create_policy(None), frame, r"$\price$", action_names=["_buy", r"$\sell$"], ax=ax) is ax
    ax.figure.canvas.draw()  # fails on an unknown mathtext symbol
    assert_price_curve(ax)
    assert len(ax.get_legend().get_texts()) == 2


def test_dict_observation_keys():
    policy = fastpg.LinearSoftmax(3, 2, theta=[[0, 0], [0, -2], [0, 1]])
    space = spaces.Dict(charge=spaces.Discrete(2), price=spaces.Box(-9, 9, (1,)))
    policy.adopt_env_spaces(observation_spaces.from_gymnasium(space), action_spaces.create_discrete_actions(2))
    assert_price_curve(plot_policy(policy, [{"price": [p], "charge": int(c)} for p, c in GRID], "price"))


def test_grid_marks_greedy_action_under_recorded_masks():
    masks = np.column_stack([np.ones(6, bool), GRID[:, 0] < 3])
    ax = plot_policy(create_policy(), fastpg.Episode(GRID, [0] * 6, [0] * 6, masks), "price", "charge")
    assert ax.lines[1].get_xydata().tolist() == [[1, 0]]
    assert len(ax.lines[0].get_xydata()) == 5
    assert ax.lines[0].get_marker() != ax.lines[1].get_marker()


def test_continuous_component():
    policy = fastpg.LinearGaussian(2, 2, theta=[[0, 2], [0, 1], [0, 0]])
    assert plot_policy(policy, GRID, 0, component=1).lines[0].get_ydata().tolist() == [-3.5, 2.5, 6.5]
    mesh = plot_policy(policy, GRID, 0, 1, component="action[1]").collections[0]
    assert mesh.get_array().tolist() == [[-4, 2, 6], [-3, 3, 7]]


def test_multi_discrete_component_of_table():
    policy = fastpg.TabularSoftmax(2, [3, 2], theta=[[0, 0, 0, 0, 1], [0, 0, 0, 0, -1]])
    ax = plot_policy(policy, pd.DataFrame({"stock": [0, 1]}), "stock", component=1)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), expit([1, -1]))


def test_evenly_spaced_values_are_not_binned():
    prices = np.linspace(-3, 3, 101)
    ax = plot_policy(create_policy(), pd.DataFrame({"price": prices, "charge": 0}), "price")
    np.testing.assert_allclose(ax.lines[1].get_ydata(), expit(prices))


def test_many_actions_are_drawn_as_quantity():
    ax = plot_policy(fastpg.TabularSoftmax(12, 12, theta=np.eye(12)[::-1]), range(12), 0)
    assert ax.lines[0].get_ydata().tolist() == list(range(11, -1, -1))


def test_candidates_exclude_padding():
    ax = plot_policy(fastpg.StateActionSoftmax(1, theta=[1]), [[[1.0], [2.0]], [[5.0]]], 0)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[1, expit(-1)], [2, expit(1)], [5, 1]])


def test_mixed_components():
    space = spaces.Dict(amount=spaces.Box(-1, 1), mode=spaces.Discrete(2))
    policy = fastpg.LinearMixed(2, space, theta=[[0, 1, 0.25], [0, -2, 0], [0, 0, 0]])
    assert_price_curve(plot_policy(policy, GRID, 0, component="mode"))
    assert plot_policy(policy, GRID, 0, component="amount").lines[0].get_ydata().tolist() == [-0.5, 0.25, 0.75]


def test_large_batch_keeps_masks_aligned_and_resolves_central_values():
    observations = np.random.default_rng(0).uniform(-1, 1, (200_000, 2))
    observations[::1000, 0] = 1e4
    is_positive = observations[:, 0] > 0
    ax = plot_policy(create_policy(), observations, "price", mask=np.column_stack([~is_positive, is_positive]))
    prices, probabilities = ax.lines[1].get_data()
    is_far = np.abs(prices) > 0.1
    assert is_far.sum() > 30
    np.testing.assert_array_equal(probabilities[is_far], prices[is_far] > 0)


def test_recorded_run():
    policy = fastpg.LinearSoftmax(4, 2)
    run = fastpg.evaluate("CartPole-v1", policy, episodes=3, record=True, rng=0)
    assert set(plot_policy(policy, run, 2).lines[0].get_ydata()) == {0.5}
    with pytest.raises(ValueError, match="record=True"):
        plot_policy(policy, fastpg.evaluate("CartPole-v1", policy, episodes=1, rng=0), 2)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"x": "prize"}, r"x must be an index or one of \['price', 'charge'\]; got 'prize'"),
        ({"y": 2}, "y must be at most 1; got 2"),
        ({"y": "price"}, "different inputs"),
        ({"observations": GRID[0]}, "got only one"),
        ({"observations": []}, "at least one observation"),
        ({"observations": None}, "observations must be a batch"),
        ({"observations": GRID * np.nan}, "must be finite"),
        ({"observations": np.zeros((4, 3))}, "must have shape"),
        ({"component": "power"}, "component must be an index or one of"),
        ({"action_names": ["buy"]}, "action_names"),
        ({"policy": create_policy(None), "x": "price"}, "inputs have no names"),
    ],
)
def test_invalid_argument_creates_no_figure(arguments, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        plot_policy(**{"policy": create_policy(), "observations": GRID, "x": 0} | arguments)
    assert not plt.get_fignums()
