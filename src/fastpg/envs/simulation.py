"""Simulations: models that own their loop, and call the agent whenever they need a decision."""

import contextvars
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
lazy import greenlet
lazy import gymnasium

from .._spaces import actions, observations
from .._spaces.actions import ActionSpace
from .._spaces.observations import Space

type GymnasiumSpace = gymnasium.Space[Any]  # An alias is evaluated lazily, so the dataclass imports no Gymnasium.


@dataclass(frozen=True, eq=False)
class Simulation:
    """A model that runs its own loop, such as a SimPy or Mesa model, for `train`, `evaluate` and `sweep`.

    Parameters
    ----------
    simulate : callable
        ``simulate(agent, rng)`` runs one episode, which terminates when the function returns. It calls
        ``agent.act(observation, mask=None, elapsed=1.0)`` for each decision, and ``agent.reward(reward)`` for each
        reward. To report that the episode was truncated, it calls ``agent.end(final_observation)`` before it returns.
        `rng` is a `numpy.random.Generator` for the episode, and should be the model's only source of randomness.
        ``agent.reward(reward, metrics={"late": 1})`` also adds to the metrics that `train` or `evaluate` names.
    observation_space : gymnasium.Space
        The space of the observations. If `action_space` is None, it is a one-dimensional `Box` for one candidate.
    action_space : gymnasium.Space or None
        The space of the actions. If it is None, an observation is a matrix with one row per candidate, the number of
        rows may vary, and the action is the index of a row.

    Raises
    ------
    TypeError
        If `simulate` is not a regular function of two arguments, or a space is not supported.

    Examples
    --------
    >>> from gymnasium import spaces
    >>> def simulate(agent, rng):
    ...     for _ in range(10):
    ...         offers = rng.uniform(size=(rng.integers(2, 6), 1))
    ...         agent.reward(offers[agent.act(offers), 0])
    >>> simulation = Simulation(simulate, spaces.Box(0, 1, (1,)), None)
    >>> fastpg.train(simulation, steps=5000, rng=0).policy.act([[0.2], [0.9], [0.4]], greedy=True)
    1
    """

    simulate: Callable[[Any, np.random.Generator], object]
    observation_space: GymnasiumSpace
    action_space: GymnasiumSpace | None

    def __post_init__(self) -> None:
        _validate_function(self.simulate)
        convert_spaces(self)

    def __repr__(self) -> str:
        name = getattr(self.simulate, "__name__", type(self.simulate).__name__)
        return f"Simulation({name}, {self.observation_space}, {self.action_space})"


def _validate_function(simulate: Callable[..., object]) -> None:
    if not callable(simulate):
        raise TypeError(f"simulate must be a function simulate(agent, rng); got {simulate!r:.80}")
    if inspect.isgeneratorfunction(simulate) or inspect.iscoroutinefunction(simulate):
        raise TypeError(
            "simulate must run the episode when it is called; got a generator or async function. "
            "With SimPy, create the environment and call its run() inside simulate"
        )
    try:
        inspect.signature(simulate).bind("agent", "rng")
    except TypeError as error:
        raise TypeError(f"simulate must accept two arguments, (agent, rng): {error}") from None


def convert_spaces(simulation: Simulation) -> tuple[Space, ActionSpace]:
    """Return the spaces of `simulation`. With a variable number of candidates, they describe a single candidate."""
    space = observations.from_gymnasium(simulation.observation_space)
    if simulation.action_space is not None:
        return space, actions.from_gymnasium(simulation.action_space)
    if space.kind != "box" or len(space.shape) != 1:
        raise TypeError(
            "with action_space=None, observation_space must be a one-dimensional Box for one candidate; "
            f"got {simulation.observation_space}"
        )
    return space._replace(shape=(1, *space.shape)), actions.create_discrete_actions(1)


class SimulationExit(BaseException):
    """Raised from `agent.act` to leave `simulate` early. Like `GeneratorExit`, it is not an `Exception`."""


class SimulationRunner:
    """One instance of a simulation, in a coroutine that can pause inside `agent.act`.

    A greenlet runs in the caller's thread, so thread-local state and signals work as in a direct call.
    """

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self._coroutine: greenlet.greenlet | None = None

    @property
    def unwrapped(self) -> Self:
        """The instance itself, as for a Gymnasium environment without wrappers."""
        return self

    def start_coroutine(self, function: Callable[[], object]) -> None:
        """Close any current coroutine, and create one that calls `function` at the next `resume`."""
        self.close()
        self._coroutine = greenlet.greenlet(function)
        self._coroutine.gr_context = contextvars.copy_context()

    def resume(self) -> Any:
        """Run the coroutine until it calls `pause`, and return that call's value. Its exceptions propagate."""
        assert self._coroutine is not None
        self._coroutine.parent = greenlet.getcurrent()
        return self._coroutine.switch()

    def pause(self, value: object) -> None:
        """Return `value` from `resume`. If the runner is closed instead of resumed, raise `SimulationExit`."""
        caller = greenlet.getcurrent().parent
        assert caller is not None
        caller.switch(value)

    def close(self) -> None:
        """Unwind a paused coroutine, so that its `finally` blocks run and its memory is released."""
        coroutine = self._coroutine
        self._coroutine = None
        if coroutine:
            coroutine.parent = greenlet.getcurrent()
            with suppress(SimulationExit):
                coroutine.throw(SimulationExit)

    def is_closing(self) -> bool:
        """Return whether `close` is unwinding the coroutine that calls this method."""
        return self._coroutine is not greenlet.getcurrent()

    def __repr__(self) -> str:
        return repr(self.simulation)
