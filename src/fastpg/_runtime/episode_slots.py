"""Episodes in progress in a loop that the caller owns, in Python or in compiled code."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .._kernel import core, get_vtable_address, registry
from .._storage.migrations.format_2 import Fragment
from .._utils import validation
from .._utils.validation import Array, IntArray
from ..errors import Status
from ..features import Kind
from .declared_arrays import DeclaredArrays, get_field_views, resize_array, restore_arrays
from .learners import Learners
from .ppo_learner import PPOLearner


class EpisodeSlots:
    """One episode slot for each random stream in `streams`. If `shares_learner` is true, all use the first learner."""

    def __init__(
        self, learners: Learners, streams: Array, *, shares_learner: bool = True, max_episode_steps: int | None = None
    ) -> None:
        self._learners = learners
        self.count = len(streams)
        self.records = np.zeros(self.count, core.EPISODE_SLOT)
        self.records["stream"] = streams
        self.declared = DeclaredArrays(learners.declarations, self.count, per_slot=True)
        self.kernel = core.EpisodeSlots(
            get_vtable_address("agent_api"), learners.kernel, shares_learner, max_episode_steps or 0
        )
        self.kernel.bind_arrays(self.count, self.records, self.declared.arrays)
        self.fast_paths = [
            name for name in registry.AGENT_FAST_PATHS if self.kernel.install_fast_path(get_vtable_address(name))
        ]

    def resize(self, count: int, capacity: int) -> None:
        if capacity > len(self.records):
            self.records = resize_array(self.records, self.count, capacity)
            slots = self.declared.arrays
            self.declared.arrays = [
                array if array is None else resize_array(array, self.count, capacity) for array in slots
            ]
        self.kernel.bind_arrays(count, self.records, self.declared.arrays)
        self.count = count

    def act(
        self, slot_indices: IntArray | None, observations: core.Observations, actions: Array, greedy: bool = False
    ) -> int:
        """Write to `actions`, and return a status. If `observations` complete a rollout, its update runs first."""
        self._extend_records(observations)
        status = self.kernel.act(slot_indices, observations, actions, greedy)
        if status == Status.ROLLOUT_FULL:
            return self._learners.update_if_due() or self.kernel.act(slot_indices, observations, actions)
        return status

    def end(
        self, slot_indices: IntArray | None, count: int, final_observations: core.Observations | None, elapsed: float
    ) -> int:
        if self._learners.buffer is None:
            return self.kernel.end(slot_indices, count, final_observations, elapsed)
        self._extend_records(final_observations)
        return self.kernel.end(slot_indices, count, final_observations, elapsed) or self._learners.update_if_due()

    def replay_episode(
        self,
        observations: core.Observations,
        actions: Array,
        rewards: Array,
        final_observation: core.Observations | None,
        elapsed: float,
    ) -> int:
        """Process a complete recorded episode in the first slot, and return a status."""
        self._extend_records(observations)
        self._extend_records(final_observation)
        status = self.kernel.replay_episode(observations, actions, rewards, final_observation, elapsed, 0)
        while status == Status.ROLLOUT_FULL:
            self.kernel.discard_episodes(
                [0]
            )  # the earlier steps are in the rollout, so the remainder starts an episode
            step_index = self.kernel.failed_index
            status = self._learners.update_if_due()
            status = status or self.kernel.replay_episode(
                observations, actions, rewards, final_observation, elapsed, step_index
            )
        return status or self._learners.update_if_due()

    def end_restored_step(self, slot_index: int, step: dict[str, Array], action_count: int) -> int:
        """Restore an episode of one `step` in a slot, terminate it, and return a status. All slots must be idle."""
        lengths = np.zeros(self.count, np.int64)
        lengths[slot_index] = 1
        if self._learners.buffer:
            self._learners.buffer.reserve_capacity(self.count, action_count)
        self.kernel.write_episodes(lengths, step, action_count)
        self.records["begun"][slot_index] = True
        try:
            return self.end(np.array([slot_index]), 1, None, 1.0)
        finally:
            self.kernel.discard_episodes([slot_index])

    def refill_rollout_buffer(self, fragments: Iterable[Fragment]) -> None:
        """Fill PPO's empty buffer with steps that the learner has already counted, without running an update."""
        learner = self._learners.rollout_learner
        counters = self._learners.counters.copy()
        assert isinstance(learner, PPOLearner)
        learner.clear_transitions(validation.NO_LIMIT)
        for fragment in fragments:
            self._learners.policy.kernel_backend.check_status(self.replay_episode(*fragment))
        learner.resolve_settings()
        self._learners.counters[...] = counters

    def _extend_records(self, observations: core.Observations | None) -> None:
        if self._learners.buffer:
            self._learners.buffer.reserve_capacity(self.count, observations.candidate_count if observations else 0)

    def get_state(self) -> dict[str, Any]:
        """Return the slots' arrays by saved key. `steps` holds the concatenated steps of the episodes in progress."""
        lengths, steps = self.kernel.read_episodes()
        policy = self._learners.policy
        if policy.kernel_backend.feature_kind == Kind.CANDIDATES:
            _trim_candidates(steps, policy.observation_encoder.count_inputs())
        elif policy.kernel_backend.feature_kind != Kind.TABULAR:
            del steps["indices"]
        return self._get_arrays() | {"lengths": lengths, "steps": steps}

    def restore_state(self, saved: dict[str, Any]) -> None:
        """Restore the result of `get_state`. Every index and shape is validated, because the kernel checks none."""
        restore_arrays(arrays := self._get_arrays(), saved)
        self.declared.rebuild_row_sets(arrays)
        lengths = validation.validate_indices(
            "lengths", saved["lengths"], 2 if self._learners.is_online else 2**31 - 1, (self.count,)
        )
        if step_count := int(lengths.sum()):
            steps, action_count = self._validate_steps(saved["steps"], step_count)
            if self._learners.rollout_learner:
                self._learners.rollout_learner.reserve_capacity(self.count, action_count)
            self.kernel.write_episodes(lengths, steps, action_count)

    def _get_arrays(self) -> dict[str, Array]:
        return {
            name: array[: self.count]
            for name, array in (get_field_views(self.records) | self.declared.get_named_views()).items()
        }

    def _validate_steps(self, saved: dict[str, Any], step_count: int) -> tuple[dict[str, Array], int]:
        learners = self._learners
        policy = learners.policy
        steps = {
            name: validation.validate_numeric(name, saved[name], (step_count,)) for name in ("rewards", "discounts")
        }
        action_count = candidate_counts = (
            np.shape(saved["observations"])[1]
            if policy.kernel_backend.feature_kind == Kind.CANDIDATES
            else policy.theta.shape[-1]
        )
        if policy.kernel_backend.feature_kind == Kind.TABULAR:
            steps["indices"] = validation.validate_indices(
                "indices", saved["indices"], len(policy.theta), (step_count,)
            )
        else:
            shape = (action_count,) * (policy.kernel_backend.feature_kind == Kind.CANDIDATES) + (
                policy.observation_encoder.count_inputs(),
            )
            steps["observations"] = validation.validate_floats(
                "observations", saved["observations"], (step_count, *shape)
            )
            steps["indices"] = np.zeros(step_count)
        if policy.kernel_backend.feature_kind == Kind.CANDIDATES:
            candidate_counts = steps["indices"] = validation.validate_indices(
                "indices", saved["indices"], action_count + 1, (step_count,)
            )
        actions = saved["actions"] + np.int64(policy.action_mapper.first_action)
        steps["actions"] = policy.action_mapper.to_samples("actions", actions, (step_count,), action_count)
        if policy.kernel_backend.feature_kind == Kind.CANDIDATES:
            validation.reject_where(
                "actions", actions, steps["actions"][:, 0] >= candidate_counts, "be among the candidates"
            )
        if "masks" in saved:
            shape = step_count, action_count - policy.kernel_backend.mean_count
            steps["masks"] = policy.action_mapper.validate_masks("masks", saved["masks"], shape)
        if learners.critic_state_size:
            shape = step_count, learners.critic_state_size
            steps["critic_states"] = validation.validate_floats("critic_states", saved["critic_states"], shape)
        if learners.rollout_learner:
            width = action_count + self.kernel.extra_parameter_count
            steps["parameters"] = validation.validate_numeric("parameters", saved["parameters"], (step_count, width))
        return steps, action_count


def _trim_candidates(steps: dict[str, Array], features: int) -> None:
    """Give the arrays in `steps` a candidate axis of the largest count, and zero the unused candidates."""
    candidate_counts = steps["indices"]
    steps["observations"] = steps["observations"].reshape(
        len(candidate_counts), steps["observations"].shape[1] // features, features
    )
    for name in steps.keys() & {"observations", "masks", "parameters"}:
        steps[name] = steps[name][:, : candidate_counts.max(initial=0)]
        steps[name][np.arange(steps[name].shape[1]) >= candidate_counts[:, None]] = 0
