"""The `Population` class: many agents with vectorized `act`, `reward` and `end`."""

import copy
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._kernel import core
from ._runtime.agent_base import AgentBase
from ._runtime.episode_driver import EpisodeDriver
from ._runtime.episode_slots import EpisodeSlots
from ._runtime.learners import create_learners
from ._runtime.streams import create_streams, make_key
from ._spaces.actions import Action
from ._utils import validation
from ._utils.validation import Array, FloatArray, IntArray, Seed
from .algorithms import PPO, Algorithm, RolloutAlgorithm, as_algorithm
from .errors import Status, create_error
from .policies import LinearGaussian, Policy, as_policy
from .policies.backend import create_gaussian_error
lazy from ._storage import archive
lazy from ._storage.archive import FilePath
lazy from ._storage.components import serialize_component
lazy from ._storage.migrations.format_1 import upgrade_population


class Population(AgentBase):
    """Many agents that act and learn in vectorized calls, each in its own episode.

    Array arguments have one row per selected agent, and are validated before any agent changes. If the update of one
    agent fails, the other updates still apply. `population[i]` is a single agent with the `act`, `reward` and `end`
    methods of `Agent`, at the same speed.

    Parameters
    ----------
    policy : Policy
        The initial policy. Each agent trains its own copy, unless `shared` is true.
    algorithm : Algorithm, default=NaturalGradient()
        One of `Reinforce`, `BatchReinforce`, `ActorCritic` and `NaturalGradient`.
    size : int, default=None
        The number of agents, which is required.
    shared : bool, default=False
        If true, all agents train `policy` itself, in place.
    rng : int or numpy.random.Generator, optional
        The seed, in any form that `numpy.random.default_rng` accepts.

    Raises
    ------
    TypeError
        If `size` is missing, or `algorithm` is `PPO` or a `RolloutAlgorithm`.

    Examples
    --------
    >>> population = fastpg.Population(fastpg.TabularSoftmax(1, 2), fastpg.Reinforce(0.1), 50, rng=0)
    >>> for _ in range(100):
    ...     population.reward(population.act(np.zeros(50, int)))
    ...     population.end()
    >>> population.policy(7).act(0, greedy=True)
    1
    """

    def __init__(
        self,
        policy: Policy,
        algorithm: Algorithm | None = None,
        size: int | None = None,
        shared: bool = False,
        *,
        rng: Seed = None,
    ) -> None:
        if size is None:
            raise TypeError("Population() requires size, the number of agents, as in Population(policy, size=100)")
        self._shared = validation.validate_flag("shared", shared)
        self._initialize(
            as_policy(policy) if shared else as_policy(policy).copy(), as_algorithm(algorithm), make_key(rng)
        )
        self.grow(validation.validate_count("size", size, 0))

    def _initialize(self, policy: Policy, algorithm: Algorithm, key: Array) -> None:
        if isinstance(algorithm, RolloutAlgorithm):
            raise TypeError(
                f"algorithm must be a compiled algorithm in a Population; got {algorithm!r}, which runs in NumPy"
            )
        if policy.action_mapper.space and policy.action_mapper.space.kind == "mixed":
            raise ValueError("a Population cannot train mixed actions; use an Agent with PPO for each policy")
        if isinstance(algorithm, PPO):
            raise TypeError("algorithm cannot be PPO in a Population; use an Agent for each policy")
        self._policy = policy
        self._algorithm = algorithm
        self._key = key
        unused_key = np.zeros_like(key)  # only `train` uses a learner's key
        self._learners = create_learners(policy, algorithm, policy.theta[None], unused_key)
        self._slots = EpisodeSlots(self._learners, create_streams(key, []), shares_learner=self._shared)
        self._initial_arrays = self._learners.get_arrays()
        self._size = self._created_count = 0

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, agent: int) -> Member:
        self._reject_overrides("population[i]")
        if not -self._size <= operator.index(agent) < self._size:
            raise IndexError(f"agent index {agent} is out of range for a population of size {self._size}")
        return Member(self, operator.index(agent) % self._size)

    @property
    def size(self) -> int:
        """The number of agents."""
        return self._size

    @property
    def shared(self) -> bool:
        """Whether all agents train the same θ."""
        return self._shared

    @property
    def theta(self) -> FloatArray:
        """The agents' parameters, as a writable array of shape (size, ...).

        If θ is shared, every row is a view of it. `grow` may reallocate the array.
        """
        theta = self._learners.theta
        if self._shared:
            return np.lib.stride_tricks.as_strided(theta, (self._size, *theta.shape[1:]), (0, *theta.strides[1:]))
        return theta[: self._size]

    @theta.setter
    def theta(self, values: ArrayLike) -> None:
        self.theta[...] = validation.validate_floats("theta", values)

    def policy(self, agent: int) -> Policy:
        """Return a copy of one agent's policy.

        Parameters
        ----------
        agent : int
            The index of the agent.

        Returns
        -------
        Policy
            An independent policy with that agent's θ.

        Raises
        ------
        ValueError
            If `agent` is out of range.
        """
        policy = self._policy.copy()
        policy.theta = self.theta[validation.validate_count("agent", agent, 0, self._size - 1)]
        return policy

    def act(
        self,
        observations: object,
        who: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        elapsed: ArrayLike | None = None,
        *,
        states: ArrayLike | None = None,
        greedy: bool = False,
    ) -> Action:
        """Sample an action for each selected agent.

        Parameters
        ----------
        observations : array_like of shape (n_selected, ...)
            The observation of each selected agent.
        who : array_like of int or bool, optional
            The distinct indices of the agents, or a boolean mask. By default, all agents.
        mask : array_like of bool, shape (n_selected, n_actions), optional
            True for each action that is allowed.
        elapsed : float or array_like of shape (n_selected,), default=1.0
            The time since each agent's previous action.
        states : array_like of shape (n_selected, state_size), optional
            The inputs of a `Critic` that has its own features, when the policy is a `StateActionSoftmax`.
        greedy : bool, default=False
            If true, return the most probable actions, which are not learned from.

        Returns
        -------
        ndarray of shape (n_selected,) or (n_selected, action_size)
            The actions. For a `Dict` or `Tuple` action space, a dict or tuple of such arrays.

        Raises
        ------
        ValueError
            If an argument is invalid.
        TrainingError
            If an update would make an agent's θ non-finite.
        """
        indices, count = self._select_agents(who)
        actions = self._policy.action_mapper.allocate_actions(count)
        if count:
            encoded = self._encode_observations("observations", observations, count, mask, elapsed, states)
            self._check_status(
                self._slots.kernel.act(indices, encoded, actions, validation.validate_flag("greedy", greedy)), indices
            )
        return self._policy.action_mapper.to_actions(actions)

    def reward(self, rewards: ArrayLike, who: ArrayLike | None = None) -> None:
        """Add a reward to the most recent action of each selected agent.

        Parameters
        ----------
        rewards : float or array_like of shape (n_selected,)
            One reward for all the selected agents, or one for each.
        who : array_like of int or bool, optional
            The distinct indices of the agents, or a boolean mask. By default, all agents.

        Raises
        ------
        ValueError
            If `rewards` is not finite or has the wrong shape, or `who` is invalid.
        """
        indices, count = self._select_agents(who)
        self._check_status(self._slots.kernel.reward(indices, _broadcast_floats("rewards", rewards, count)), indices)

    def end(
        self,
        who: ArrayLike | None = None,
        final_observations: object = None,
        *,
        mask: ArrayLike | None = None,
        elapsed: ArrayLike | None = None,
        states: ArrayLike | None = None,
    ) -> None:
        """End the episodes of the selected agents, and run the updates that are due.

        Parameters
        ----------
        who : array_like of int or bool, optional
            The distinct indices of the agents, or a boolean mask. By default, all agents.
        final_observations : array_like of shape (n_selected, ...), optional
            The observations at which the episodes were truncated. Omit them if the episodes terminated.
        mask : array_like of bool, shape (n_selected, n_actions), optional
            The actions that are allowed at `final_observations`.
        elapsed : float or array_like of shape (n_selected,), default=1.0
            The time since each agent's last action. It must be a scalar if the episodes terminated.
        states : array_like of shape (n_selected, state_size), optional
            The critic's inputs at `final_observations`.

        Raises
        ------
        ValueError
            If an argument is invalid.
        TrainingError
            If an update would make an agent's θ non-finite.
        """
        indices, count = self._select_agents(who)
        encoded_finals = None
        if count and final_observations is not None:
            encoded_finals = self._encode_observations(
                "final_observations", final_observations, count, mask, elapsed, states
            )
        elif elapsed is not None and np.ndim(elapsed):
            raise ValueError("elapsed must be a scalar for episodes that terminated")
        final_elapsed = 1.0 if encoded_finals or elapsed is None else validation.validate_number("elapsed", elapsed, 0)
        status = self._slots.kernel.end(indices, count, encoded_finals, final_elapsed)
        self._check_status(Status.OK if status == Status.NO_EPISODE else status, indices)

    def reset(self, who: ArrayLike | None, parent: ArrayLike | None = None) -> None:
        """Replace the selected agents with new ones, and discard their episodes.

        Parameters
        ----------
        who : array_like of int or bool
            The distinct indices of the agents, or a boolean mask.
        parent : int or array_like of int, optional
            The agent whose learned state the new agents copy, or one such agent for each. By default they start from
            the initial policy.

        Raises
        ------
        ValueError
            If an index is out of range, or `who` repeats an index.
        """
        indices, count = self._select_agents(who)
        rows = np.arange(count) if indices is None else indices
        parents = (
            None
            if parent is None
            else validation.validate_indices("parent", parent, self._size, (count,) * np.ndim(parent))
        )
        with self._learners.lock_theta():
            self._slots.kernel.discard_episodes(rows.tolist())
            self._initialize_agents(rows, count, parents)

    def grow(self, n: int) -> IntArray:
        """Add agents that start from the initial policy.

        Parameters
        ----------
        n : int
            The number of agents to add.

        Returns
        -------
        ndarray of int, shape (n,)
            The indices of the new agents.

        Raises
        ------
        ValueError
            If `n` is negative.
        """
        size = self._size + validation.validate_count("n", n, 0, 2**40)
        with self._learners.lock_theta():
            capacity = len(self._slots.records)
            if size > capacity:
                capacity = max(size, 3 * self._size // 2)
                if not self._shared:
                    self._learners.resize_arrays(self._size, capacity)
            self._slots.resize(size, capacity)
            first_index = self._size
            self._size = size
            self._initialize_agents(slice(first_index, size), size - first_index, None)
        return np.arange(first_index, size)

    def save(self, path: FilePath) -> None:
        """Save the population to an .npz file that `fastpg.load` opens.

        Parameters
        ----------
        path : str or path-like
            The file to write. An existing file is replaced atomically.

        Raises
        ------
        OSError
            If the file cannot be written.
        """
        archive.write_archive(
            path,
            {
                "kind": "population",
                **{name: serialize_component(component) for name, component in self.__getstate__().items()},
            },
        )

    def _initialize_agents(self, rows: IntArray | slice, count: int, parents: IntArray | None) -> None:
        self._slots.records["stream"][rows] = create_streams(self._key, -1 - self._created_count - np.arange(count))
        self._created_count += count
        if self._shared:
            return
        for array, initial_array in zip(self._learners.get_arrays(), self._initial_arrays, strict=True):
            array = _view_as_bytes(array)  # faster, because NumPy copies a structured array field by field
            array[rows] = _view_as_bytes(initial_array) if parents is None else array[parents]

    def _select_agents(self, who: ArrayLike | None) -> tuple[IntArray | None, int]:
        if who is None:
            return None, self._size
        array = np.atleast_1d(validation.validate_numeric("who", who))
        if array.dtype == bool:
            indices = (
                validation.validate_flags("who", array, (self._size,)).copy().nonzero()[0]
            )  # another thread cannot change the copy
            return np.ascontiguousarray(indices), len(indices)
        indices = validation.validate_indices("who", array, self._size, (None,))
        validation.validate_distinct("who", indices)
        return indices, len(indices)

    def _encode_observations(
        self,
        name: str,
        observations: object,
        count: int,
        mask: ArrayLike | None,
        elapsed: ArrayLike | None,
        states: ArrayLike | None,
    ) -> core.Observations:
        encoded, masks = self._policy.observation_encoder.encode_steps(
            observations, mask, name, "mask", acting=name == "observations"
        )
        if len(encoded) != count:
            raise ValueError(f"{name} must have a row for each of the {count} selected agents; got {len(encoded)}")
        if elapsed is not None:
            elapsed = _broadcast_floats("elapsed", elapsed, count)
            validation.reject_where("elapsed", elapsed, elapsed < 0, "be at least 0")
        return self._policy.observation_encoder.to_kernel(
            encoded, masks, elapsed, self._learners.validate_critic_states("states", states, count)
        )

    def _check_status(self, status: int, indices: IntArray | None) -> None:
        if status in (Status.BAD_THETA, Status.DIVERGED):
            self._learners.raise_any_fault()
            validation.validate_floats("theta", self.theta)
        if status:
            row = self._slots.kernel.failed_index
            agent = row if indices is None or status == Status.BUSY else indices[row]
            if status in (Status.BAD_THETA, Status.DIVERGED) and isinstance(self._policy, LinearGaussian):
                raise create_gaussian_error(self.theta[agent, -1], f"for agent {agent}")
            raise create_error(status, "" if status == Status.BUSY else f"for agent {agent}")

    def __getstate__(self) -> dict[str, Any]:
        with self._learners.lock_theta():
            count = max(self._size, 1)
            arrays = {"theta": self._learners.theta[:count], "learners": self._learners.get_state(count)}
            arrays = copy.deepcopy(arrays | {"actors": self._slots.get_state()})
        return {
            "policy": self._policy,
            "algorithm": self._algorithm,
            "key": self._key,
            "shared": self._shared,
            "size": self._size,
            "births": self._created_count,
            "learning": self.learning,
            **arrays,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "learners" not in state:
            state = upgrade_population(state)
        self._shared = validation.validate_flag("shared", state["shared"])
        self._initialize(
            state["policy"],
            state["algorithm"],
            validation.validate_numeric("key", state["key"], (3,)).astype(np.uint64),
        )
        size = validation.validate_count("size", state["size"], 0, len(state["actors"]["lengths"]))
        theta = validation.validate_numeric(
            "theta", state["theta"], (1 if self._shared else max(size, 1), *self._policy.theta.shape)
        )
        self.grow(size)
        self._created_count = validation.validate_count("births", state["births"], 0)
        self.learning = state["learning"]
        self._learners.theta[...] = theta
        self._learners.restore_state(state["learners"])
        self._slots.restore_state(state["actors"])

    def __repr__(self) -> str:
        return f"Population({self._policy!r}, {self._algorithm!r}, {self._size}, shared={self._shared})"


class Member(EpisodeDriver):
    """One agent of a `Population`, as returned by `population[i]`. It remains valid when the population grows."""

    def __init__(self, population: Population, index: int) -> None:
        self._population = population
        self._slot_index = index
        self._slot_indices = np.array([index])
        self._policy = population._policy
        self._learners = population._learners
        self._slots = population._slots
        self._kernel = self._slots.kernel

    def _check_status(self, status: int) -> None:
        if status < 0:
            self._population._check_status(status, self._slot_indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._population, self._slot_index)

    def __repr__(self) -> str:
        return f"{self._population!r}[{self._slot_index}]"


def _broadcast_floats(name: str, values: ArrayLike, count: int) -> FloatArray:
    array = validation.validate_floats(
        name, values, None if validation.validate_numeric(name, values).ndim == 0 else (count,)
    )
    return array if array.ndim else np.full(count, array)


def _view_as_bytes(array: Array) -> Array:
    return array.reshape(len(array), array[:1].size or 1).view(np.uint8)
