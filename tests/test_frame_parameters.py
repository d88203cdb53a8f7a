"""pandas objects as the parameters and scratch space of a model."""

import ctypes
import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest

import fastpg
from fastpg._jit.frames import InvalidColumn
from fastpg._jit.parameters import read_parameters, read_scratch, to_interpreter_argument

pd = pytest.importorskip("pandas")
pytest.importorskip("numba")


def create_frame():
    times = pd.date_range("2025-01-30", periods=96, freq="h", tz="Europe/Berlin")
    columns = {
        "price": np.arange(96) / 4,
        "Load (MW)": pd.array(np.arange(96) % 5, "Int64"),
        "is_peak": times.hour > 17,
        "zone": "north",
        "time": times,
        "early_gap": [np.nan] + [1.0] * 95,
        "late_gap": [1.0] * 95 + [np.nan],
    }
    return pd.DataFrame(columns, times)


def reset(state, rng):
    pass


def step(state, action, rng, parameters):
    t = int(state[0])
    state[0] += 1
    return parameters.price[t] * parameters["Load (MW)"][t] + parameters.is_peak[t], t + 1 == len(parameters.price)


def compute_expected_return(frame):
    return (frame["price"] * frame["Load (MW)"] + frame["is_peak"]).sum()


def create_env(step, parameters):
    return fastpg.envs.jit(reset, step, state_size=1, n_actions=2, horizon=500, parameters=parameters)


def compute_return(env):
    return fastpg.evaluate(env, fastpg.LinearSoftmax(1, 2), episodes=1, rng=0).returns[0]


def test_other_rows_reuse_compiled_code():
    frame = create_frame()
    env = create_env(step, frame.loc["2025-01"])
    assert compute_return(env) == compute_expected_return(frame.loc["2025-01"])
    for other in frame.loc["2025-02"], frame[frame.price > 9].iloc[::-2, ::-1].assign(extra=1):
        replaced = env.with_parameters(other)
        assert replaced.kernel_backend.functions is env.kernel_backend.functions
        assert compute_return(replaced) == compute_expected_return(other)
    restored = pickle.loads(pickle.dumps(env))
    assert compute_return(restored) == compute_return(env)
    assert restored.kernel_backend.get_dynamics_id() == env.kernel_backend.get_dynamics_id()
    assert "real numbers" in restored.kernel_backend.parameter_values["zone"].message


def test_invalid_column_is_rejected_when_read():
    frame = create_frame()
    env = create_env(step, frame.loc["2025-01"])
    with pytest.raises((TypeError, ValueError), match=r"'price'.*missing values.*2025-01-30 04:00.*fillna"):
        env.with_parameters(frame.assign(price=frame.price.replace(1.0, np.nan)))
    with pytest.raises((TypeError, ValueError), match="no column 'price'"):
        env.with_parameters(frame.rename(columns={"price": "Price"}))
    with pytest.raises((TypeError, ValueError), match=r"'Load \(MW\)'.*real numbers.*to_numeric"):
        create_env(step, frame.assign(**{"Load (MW)": "1,5"}))


def step_nested(state, action, rng, parameters):
    t = int(state[0])
    state[0] += 1
    market = parameters.market
    reward = parameters.scale * market.price[t] + parameters.costs[t % 2, 1] + parameters.load[t]
    return reward + parameters.costs.shape[1], t + 1 == len(market)


def test_frames_and_series_in_dict():
    frame = create_frame()
    costs = pd.DataFrame({"a": [1, 2], "b": [3, 4], "c": [5, 6]})
    parameters = {"scale": 2, "market": frame[:48], "costs": costs, "load": frame["Load (MW)"]}
    env = create_env(step_nested, parameters)
    constant = 48 * (3.5 + 3) + frame["Load (MW)"][:48].sum()
    assert compute_return(env) == 2 * frame.price[:48].sum() + constant
    replaced = env.with_parameters(market=frame[48:])
    assert replaced.kernel_backend.functions is env.kernel_backend.functions
    assert compute_return(replaced) == 2 * frame.price[48:].sum() + constant
    record = to_interpreter_argument(read_parameters(parameters))
    assert step_nested(np.array([47.0]), 0, None, record) == (2 * 47 / 4 + 4 + 47 % 5 + 3, True)
    with pytest.raises(ValueError, match=r"parameters\['market'\]\['time'\].*dt\.hour"):
        _ = record.market.time


def test_position_is_bounds_checked():
    def step_past_end(state, action, rng, parameters):
        state[0] += 1
        return parameters[int(state[0]), 1], False

    with pytest.raises(RuntimeError, match="IndexError"):
        compute_return(create_env(step_past_end, pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})))


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.array([1, 2], "Int8"), np.array([1, 2])),
        (pd.array([1.5, 2], "Float64"), np.array([1.5, 2])),
        (pd.array([True, False], "boolean"), np.array([True, False])),
        (pd.Categorical([30, 10]), np.array([30, 10])),
        (np.array([True, False], object), np.array([True, False])),
        ([Decimal("1.5"), Decimal(2)], np.array([1.5, 2])),
        (pd.arrays.SparseArray([0.0, 2.0]), np.array([0.0, 2])),
    ],
)
def test_numeric_column_dtypes(column, expected):
    for parameters in pd.DataFrame({"x": column}), {"x": pd.Series(column)}:
        np.testing.assert_array_equal(read_parameters(parameters)["x"], expected, strict=True)


@pytest.mark.parametrize(
    ("column", "pattern"),
    [
        (pd.array([1, None], "Int64"), "missing values; got <NA> at index 1"),
        (pd.array([True, None], "boolean"), "missing values"),
        ([1.0, np.inf], "finite; got inf at index 1"),
        (["a", None], "cat.codes"),
        (pd.Categorical(["a", "b"]), "cat.codes"),
        (pd.to_timedelta([1, 2], "h"), "total_seconds"),
        (pd.to_datetime(["2025-01-01", None]), "dt.hour"),
        ([1j, 2j], "real numbers"),
    ],
)
def test_invalid_column_messages(column, pattern):
    assert pattern in read_parameters(pd.DataFrame({"x": column}))["x"].message
    with pytest.raises((TypeError, ValueError), match=r"parameters\['x'\].*" + pattern):
        read_parameters({"x": pd.Series(column)})


def test_frame_labels():
    values = read_parameters(pd.DataFrame([[1, 2, 3]], columns=["a", "b", "a"]))
    assert isinstance(values["a"], InvalidColumn) and values["b"] == 2
    assert read_parameters(pd.DataFrame(np.eye(2)))[""].tolist() == [[1, 0], [0, 1]]
    with pytest.raises(ValueError, match="at least one row"):
        read_parameters(create_frame()[:0])


def test_series_is_array_unless_labels_are_names():
    assert read_parameters(create_frame().price[4:6])[""].tolist() == [1, 1.25]
    assert read_parameters(pd.Series([1, 2], ["2025-01-01", "2025-01-02"]))[""].tolist() == [1, 2]
    assert read_parameters(pd.Series({"capacity": 4, "efficiency": 0.9})) == {"capacity": 4, "efficiency": 0.9}


def test_frame_as_scratch():
    scratch = read_scratch(pd.DataFrame({"stock": [1.5, 2.0], "age": [0, 3]}))
    assert scratch["stock"].tolist() == [1.5, 2.0] and scratch["age"].tolist() == [0, 3]


def test_c_model_rejects_invalid_column():
    pointer = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
    with pytest.raises(ValueError, match=r"parameters\['zone'\] must contain real numbers"):
        compute_return(fastpg.envs.Compiled(pointer, pointer, state_size=1, n_actions=2, parameters=create_frame()))


def test_pandas_is_not_imported():
    code = "import sys, fastpg._jit.parameters as p; p.read_parameters({'a': [1]}); assert 'pandas' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_unknown_name_lists_columns():
    with pytest.raises(TypeError, match=r"no parameter 'Load \(MW\)'; there are price, \['Load \(kW\)'\]"):
        create_env(step, create_frame().rename(columns={"Load (MW)": "Load (kW)"}))


def test_nested_dict_mixed_tuple_any_and_all():
    def step_builtins(state, action, rng, parameters):
        state[:] = 0.5, rng.integers(3, 4), True
        flags = any(state > 2) + 2 * any(state > 3) + 4 * all([state[0] > 0, state[1] > 0]) + 8 * all(state > 0.5)
        return parameters.costs["holding"] * state.sum() + flags, True

    env = fastpg.envs.jit(reset, step_builtins, state_size=3, n_actions=2, parameters={"costs": {"holding": 100}})
    for model, expected in (env, 455), (env.with_parameters(costs={"holding": 10}), 50):
        assert fastpg.evaluate(model, fastpg.LinearSoftmax(3, 2), episodes=1, rng=0).returns[0] == expected


def test_clip_accepts_scalars():
    def step_clip(state, action, rng, parameters):
        index = np.clip(int(state[0]) + 7, 0, len(parameters) - 1)
        clipped = np.clip(state[0] - 3, -0.5, 1), np.clip(2.5, None, 2), np.clip(state[0], 4, None)
        return parameters[index] + sum(np.array(clipped)) + np.clip(parameters, 15, 18).sum(), True

    assert compute_return(create_env(step_clip, pd.Series([10.0, 20.0]))) == 20 + (-0.5 + 2 + 4) + (15 + 18)


def test_mixed_tuple_index_and_list_reductions():
    def step_reduce(state, action, rng, parameters):
        values = [state[0], parameters[0], 1.0]
        return (-1, 0, 0.5)[np.argmax(values) + 1] + np.mean(values) + np.max(values), True

    assert compute_return(create_env(step_reduce, [5.0])) == 0.5 + 2 + 5
