"""A battery that trades on hourly electricity prices, under a limit on its cycles.

The policy is trained on the odd months and judged on the even ones, beside a threshold rule and the linear program that
knows every price in advance. An episode is one week, which starts with an empty battery. The prices are synthetic.
"""

import itertools

import numpy as np
import pandas as pd
from gymnasium import spaces
from scipy import optimize, signal, sparse

import fastpg

WEEK_HOURS = 168
CAPACITY = 4.0  # MWh
MAX_POWER = 1.0  # MW, into or out of the cells
EFFICIENCY = 0.93  # in each direction
CYCLE_LIMIT = 4.0  # the mean number of full discharges in a week
IDLE, CHARGE, DISCHARGE = range(3)


def generate_prices(year_count=4, seed=0):
    """Return hourly prices with morning and evening peaks, a solar dip in summer, persistent noise and spikes."""
    rng = np.random.default_rng(seed)
    times = pd.date_range("2024-01-01", periods=52 * year_count * WEEK_HOURS, freq="h")
    hours = times.hour.to_numpy()
    summer = (1 - np.cos(2 * np.pi * times.day_of_year.to_numpy() / 365)) / 2
    morning, noon, evening = (np.exp(-(((hours - peak) / 2.5) ** 2)) for peak in (8, 13, 19))
    demand = np.where(times.day_of_week < 5, 1, 0.5) * (20 * morning + 35 * evening)
    noise = signal.lfilter([1], [1, -0.93], rng.normal(0, 6, len(times)))
    spikes = (rng.random(len(times)) < 0.03 * evening) * rng.exponential(120, len(times))
    return pd.Series(70 + demand - 35 * summer * noon + noise + spikes, times, name="price")


def split_months(prices):
    """Return the weeks that start in odd months and those that start in even months, with the model's columns."""
    frame = prices.to_frame().assign(premium=prices - prices.rolling(24, min_periods=1).mean())
    is_odd = np.repeat(prices.index.month[::WEEK_HOURS] % 2 == 1, WEEK_HOURS)
    return frame[is_odd], frame[~is_odd]


def reset(state, rng, parameters):
    state[0] = WEEK_HOURS * rng.integers(len(parameters.price) // WEEK_HOURS)  # the row; state[1] is the stored energy


def step(state, action, rng, parameters, metrics):
    mode, power = action
    charged = min(power, CAPACITY - state[1]) if mode == CHARGE else 0.0
    discharged = min(power, state[1]) if mode == DISCHARGE else 0.0
    revenue = parameters.price[int(state[0])] * (discharged * EFFICIENCY - charged / EFFICIENCY)
    metrics.cycles += discharged / CAPACITY
    state[1] += charged - discharged
    is_last_hour = state[0] % WEEK_HOURS == WEEK_HOURS - 1
    if not is_last_hour:
        state[0] += 1
    return revenue, is_last_hour


def observe(state, parameters):
    row = int(state[0])
    angle = 2 * np.pi * row / 24
    return parameters.price[row], parameters.premium[row], state[1], np.sin(angle), np.cos(angle), row % WEEK_HOURS


def get_mask(state):
    return True, state[1] < CAPACITY, state[1] > 0


def create_battery(frame):
    return fastpg.envs.jit(
        reset,
        step,
        observe=observe,
        mask=get_mask,
        state_size=2,
        observation_size=6,
        observation_names=["price", "premium", "energy", "sin_hour", "cos_hour", "hour_of_week"],
        action_space=spaces.Dict(mode=spaces.Discrete(3), power=spaces.Box(0, MAX_POWER, ())),
        horizon=WEEK_HOURS,
        parameters={"price": frame.price, "premium": frame.premium, "buy_below": 0.0, "sell_above": 0.0},
        metrics=["cycles"],
    )


def apply_thresholds(observation, mask, parameters):
    """Trade at full power when the price is far enough from its mean over the last day."""
    premium = observation[1]
    if premium < parameters.buy_below and mask[CHARGE]:
        return CHARGE, MAX_POWER
    if premium > parameters.sell_above and mask[DISCHARGE]:
        return DISCHARGE, MAX_POWER
    return IDLE, 0.0


def tune_thresholds(battery):
    """Return the most profitable thresholds on a grid that keep the limit on `battery`."""
    best_profit, best_thresholds = -np.inf, {}
    for buy_below, sell_above in itertools.product(range(-36, 0, 3), range(12, 48, 3)):
        thresholds = {"buy_below": buy_below, "sell_above": sell_above}
        run = fastpg.evaluate(battery.with_parameters(thresholds), apply_thresholds, episodes=500, rng=0)
        if run.metrics["cycles"].mean() <= CYCLE_LIMIT and run.returns.mean() > best_profit:
            best_profit, best_thresholds = run.returns.mean(), thresholds
    return best_thresholds


def solve_with_foresight(prices):
    """Return the highest mean weekly profit within the limit, for a trader who knows all `prices` in advance.

    The variables are the energy that is charged, discharged and stored in each hour.
    """
    hour_count = len(prices)
    week_count = hour_count // WEEK_HOURS
    identity = sparse.eye_array(hour_count)
    weekly_difference = sparse.eye_array(WEEK_HOURS) - sparse.eye_array(WEEK_HOURS, k=-1)
    balance = sparse.hstack([-identity, identity, sparse.block_diag([weekly_difference] * week_count)])
    result = optimize.linprog(
        np.concatenate([prices / EFFICIENCY, -prices * EFFICIENCY, np.zeros(hour_count)]),
        A_ub=np.repeat([[0, 1 / CAPACITY, 0]], hour_count, axis=1),
        b_ub=[CYCLE_LIMIT * week_count],
        A_eq=balance,
        b_eq=np.zeros(hour_count),
        bounds=np.repeat([[0, MAX_POWER], [0, MAX_POWER], [0, CAPACITY]], hour_count, axis=0),
    )
    return -result.fun / week_count


def main(steps=3_000_000):
    training_months, test_months = split_months(generate_prices())
    battery = create_battery(training_months)
    run = fastpg.train(battery, steps=steps, constraints={"cycles": CYCLE_LIMIT}, rng=0)
    print(run)

    test_battery = battery.with_parameters(dict(test_months) | tune_thresholds(battery))
    policies = {"learned": run.policy, "thresholds": apply_thresholds}
    comparison = fastpg.evaluate(test_battery, policies, episodes=5000, rng=1)
    upper_bound = solve_with_foresight(test_months.price)
    print(f"On the other months:\n{comparison}\nWith perfect foresight, the mean return is {upper_bound:.0f}.")
    return run, comparison, upper_bound


if __name__ == "__main__":
    main()
