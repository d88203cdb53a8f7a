"""The protocols between a session, its collector, and the learners that update from rollouts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, Self

from .._utils.validation import Array, BoolArray, FloatArray, IntArray
from ..algorithms import Algorithm
from .env_spec import EnvSpec
from .vector_evaluation import VectorEvaluation

type RngState = Mapping[str, Any]  # the `state` of a NumPy bit generator


class Collector(Protocol):
    """A loop that steps environments, passes the transitions to the learners and records the statistics.

    The defaults describe a loop that runs one episode at a time and cannot be paused.

    Attributes
    ----------
    resumes_episodes : bool
        Whether an episode in progress continues in the next call.
    start_steps : list of int or None
        For each finished episode, a key that sorts it by start time. None if episodes do not overlap.
    evaluation : VectorEvaluation or None
        The totals of each sub-environment, in an evaluation on a vector environment.
    is_pausable : bool
        Whether the loop can reach a state that `get_episode_state` saves completely.
    is_pause_requested : bool
        While the caller sets this, `work` returns at each point where `is_paused` is true.
    rng_state : mapping or None
        While a Gymnasium environment is paused, the state of its generator before the latest reset.
    """

    resumes_episodes: bool = False
    start_steps: list[int] | None = None
    evaluation: VectorEvaluation | None = None
    is_pausable: bool = False
    is_pause_requested: bool = False
    rng_state: RngState | None = None

    def run_chunk(self, seconds: float, stop_flag: Array | None = None) -> int:
        """Collect for about `seconds`, or until `stop_flag` is set, and return a status."""

    def close(self) -> None:
        """Release the environments and workers that the loop created."""

    def get_run_statuses(self, status: int) -> list[int]:
        """Return the status of each run, given the `status` that `work` returned."""
        return [status]

    @property
    def is_paused(self) -> bool:
        """Whether the loop can be saved in its current state."""
        return self.rng_state is not None

    def restore_environment(self, rng_state: RngState) -> None:
        """Reset a new Gymnasium environment to the start of the episode at which an earlier loop paused."""
        return None

    def get_episode_state(self) -> dict[str, Any]:
        """Return the state of the episodes in progress, by saved key."""
        return {}

    def restore_episode_state(self, saved: Mapping[str, Any]) -> None:
        """Restore the result of `get_episode_state`."""
        return None


class TransitionBuffer(Protocol):
    """The storage to which the kernel appends transitions.

    Attributes
    ----------
    restarts : ndarray of bool or None
        For each lane, whether it must start a new episode.
    """

    restarts: BoolArray | None = None

    @property
    def size(self) -> int:
        """Number of transitions in a full rollout."""

    @property
    def transition_count(self) -> int:
        """Number of transitions collected and not yet used in an update."""

    @property
    def is_full(self) -> bool:
        """Whether the buffer holds a full rollout."""

    def reserve_capacity(self, slot_count: int, action_count: int) -> None:
        """Reserve capacity for `slot_count` transitions beyond a full rollout, and for `action_count` candidates."""

    def clear_transitions(self, size: int) -> None:
        """Discard all transitions, and set the rollout size."""

    def pop_restarts(self) -> BoolArray | None:
        """Return `restarts`, and reset it to None."""
        restarts = self.restarts
        self.restarts = None
        return restarts

    def unlink_slots(self, slot_indices: Iterable[int]) -> None:
        """Prevent the next transition of each of these episode slots from continuing its latest episode."""

    def get_episode_ends(self) -> BoolArray:
        """Return, for each transition, whether it ends an episode."""

    def read_arrays(self) -> dict[str, Array]:
        """Return copies of the buffer's arrays by name."""

    def read_rewards_and_elapsed(self) -> tuple[Array, Array]:
        """Return the reward and the duration of each transition."""

    def merge_arrays(self, lanes: Sequence[Mapping[str, Array]], lane_indices: IntArray, indices: IntArray) -> None:
        """For each k, append transition `indices[k]` of `lanes[lane_indices[k]]`, a result of `read_arrays`."""

    def interleave_shards(self, shards: Mapping[tuple[int, ...], Self], slot_indices: IntArray) -> tuple[Array, Array]:
        """Append complete vector steps, and return their rewards and durations.

        Each key of `shards` lists the positions within a vector step that its buffer has collected. `slot_indices`
        gives the episode slot at each position.
        """


class RolloutLearner(TransitionBuffer, Protocol):
    """A buffer that updates one policy from each full rollout.

    The defaults describe a learner that needs no information about the lanes.

    Attributes
    ----------
    budget : dict of ndarray
        A view of each field of the kernel's `Budget`.
    rule_state : dict of ndarray
        The state that the algorithm keeps between updates.
    collector_algorithm : Algorithm
        The algorithm with which a lane or a thread fills a buffer of the same type, without updating.
    uses_blas : bool
        Whether `update` may call BLAS.
    needs_episode_steps : bool
        Whether to measure an episode's length for `set_episode_steps` if a native environment has no horizon.
    """

    budget: dict[str, FloatArray]
    algorithm_state: dict[str, Array]
    collector_algorithm: Algorithm
    uses_blas: bool = False
    needs_episode_steps: bool = False

    @property
    def lane_count(self) -> int:
        """Number of concurrent episodes on a native environment."""

    def count_gymnasium_lanes(self, env_spec: EnvSpec, step_limit: int, episode_limit: int) -> int:
        """Return the number of Gymnasium environments to collect from in a call with these limits."""

    def set_environment(self, env_spec: EnvSpec) -> None:
        """Record the properties of the environment on which the settings depend."""

    def set_constrained(self, has_constraints: bool) -> None:
        """Record whether the next call has constraints, which need frequent updates."""
        return None

    def set_episode_steps(self, step_count: int | None) -> None:
        """Record the measured length of an episode, or None if the episode did not end."""
        return None

    def resolve_settings(self) -> None:
        """Resolve the rollout size and the other settings for the current environment and budget."""

    def set_restartable_lanes(self, lane_count: int) -> None:
        """Declare the number of Gymnasium lanes that an update may restart."""
        return None

    def set_paused_episodes(self, records: Array) -> None:
        """Declare the episodes of a native environment's lanes, which an update may abandon."""
        return None

    def unlink_all_slots(self) -> None:
        """Mark a gap in every episode slot's transitions, if the learner cannot detect it from the transitions."""
        return None

    def run_update(self) -> int:
        """Update from the rollout, and return a status. After a failure, the learned parameters are unchanged."""

    def get_hyperparameters(self) -> dict[str, Any]:
        """Return the resolved hyperparameters."""

    def get_state(self) -> dict[str, Any]:
        """Return the state to save, by saved key."""

    def restore_state(self, saved: Mapping[str, Any]) -> None:
        """Validate and restore the result of `get_state`."""
