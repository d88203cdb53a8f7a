"""The open decisions of an agent, and the off-policy correction with which it learns from them.

θ may change between a decision and its reward, whereas the algorithms assume samples of the current policy π. Decisions
are therefore resampled: one is learned from w = min(π(a | s) / π_b(a | s), MAX_IMPORTANCE_WEIGHT) times in expectation,
where π_b is the behavior policy. If θ has not changed, w is exactly 1. Resampling weights the whole update, including
that of a baseline or critic, whereas a weight on the reward would leave the baseline unweighted.

For `PPO`, the ratio π_new / π_b is thus the product of w and π_new / π, and only the second factor is clipped to
1 ± `clip`. Clipping the whole ratio would confine the policy to the neighborhood of π_b for the length of the delay.
A user-defined rollout algorithm receives each decision once, with its log-probability under π_b.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._kernel import core
from .._spaces.actions import Action
from .._utils import validation
from .._utils.validation import NO_LIMIT, Array, BoolArray, FloatArray
from ..algorithms import PPO, TrustRegion
from ..features import Kind
from .decision_records import DecisionRecord, deserialize_records, serialize_records
from .declared_arrays import restore_arrays
from .episode_slots import EpisodeSlots
from .learners import Learners
from .ppo_learner import PPOLearner
from .streams import create_streams

MAX_IMPORTANCE_WEIGHT = 4.0

_LOG_MAX_IMPORTANCE_WEIGHT = math.log(MAX_IMPORTANCE_WEIGHT)
_STREAM_INDEX = -(2**61)  # differs from the index of every other consumer of the agent's key
# A decision uses the slot index and the random stream of `Agent.act`, so that it gives the same results. While `act`
# has an episode in progress, it uses a second index and stream, so that the episode's steps stay linked in a rollout.
_SHARED_SLOT, _CONCURRENT_SLOT = range(2)
_SLOT_INDICES = np.array([_SHARED_SLOT]), np.array([_CONCURRENT_SLOT])


class OpenDecisions:
    """The decisions that await a reward. `agent_slots` holds the episode of `Agent.act`.

    Attributes
    ----------
    records : dict of int to DecisionRecord or None
        The step of each open decision by id, or None if the decision was made while learning was disabled.
    """

    def __init__(self, learners: Learners, agent_slots: EpisodeSlots) -> None:
        self.records: dict[int, DecisionRecord | None] = {}
        self._learners = learners
        self._policy = learners.policy
        self._next_id = 0
        self._weight_remainder = 0.5  # the fractional part of the sum of the importance weights
        self._slots = EpisodeSlots(learners, create_streams(learners.counters["key"][0], [_STREAM_INDEX] * 2))
        self._streams = self._slots.records["stream"]
        self._agent_streams = agent_slots.records["stream"]
        self._agent_has_begun = agent_slots.records["begun"]
        self._is_resampled = learners.rollout_learner is None or isinstance(learners.algorithm, PPO | TrustRegion)

    def open_decision(
        self, observation: Array, mask: BoolArray | None, critic_state: FloatArray | None
    ) -> tuple[Action, float, int]:
        """Sample an action for a validated batch of one. Return the action, its log-probability and the new id."""
        mapper = self._policy.action_mapper
        slot_index = self._get_slot_index()
        observations = self._policy.observation_encoder.to_kernel(observation, mask, None, critic_state)
        action = mapper.allocate_actions(1)
        try:
            self._sample_action(slot_index, observations, action)
            sample = np.array([self._slots.kernel.get_latest_sample(slot_index)]) if mapper.space else action
        finally:
            self._slots.kernel.discard_episodes([slot_index])
        parameters = self._allocate_parameters(observation)
        log_probability = self._compute_log_probability(observation, mask, sample, parameters)
        decision_id = self._next_id
        self._next_id += 1
        self.records[decision_id] = (
            DecisionRecord(observation, mask, critic_state, sample, parameters, log_probability)
            if self._learners.is_learning
            else None
        )
        return mapper.to_action(action[0]), log_probability, decision_id

    def validate_id(self, decision_id: object) -> int:
        """Return `decision_id` as an int, or raise KeyError if it is not the id of an open decision."""
        if not isinstance(decision_id, int | np.integer) or isinstance(decision_id, bool):
            raise KeyError(f"decision_id must be the integer `id` of a Decision; got {decision_id!r:.80}")
        if decision_id not in self.records:
            cause = "is already closed" if 0 <= decision_id < self._next_id else "was not issued by this agent"
            raise KeyError(f"decision_id must be the id of an open decision; got {decision_id}, which {cause}")
        return int(decision_id)

    def remove_decision(self, decision_id: int) -> None:
        del self.records[decision_id]
        if not self.records:
            self.records.clear()  # A dict does not release its hash table when entries are deleted.

    def resolve_decision(self, decision_id: int, reward: float) -> None:
        """Close an open decision, and learn from it. It stays open if an error precedes the update."""
        record = self.records[decision_id]
        if record is None or not self._learners.is_learning:
            self.remove_decision(decision_id)
            return
        with self._learners.lock_theta():  # raises if another call is using θ
            pass
        update_count = 1
        if self._is_resampled:
            record, update_count = self._resample_record(record)
        self.remove_decision(decision_id)
        if update_count == 0:
            self._add_to_counters(1)
        for update_index in range(update_count):
            if update_index:
                self._add_to_counters(-1)  # The kernel counts every update, but a decision is one episode.
            self._check_status(self._learn_step(record, reward))

    def _get_slot_index(self) -> int:
        return _CONCURRENT_SLOT if self._agent_has_begun[0] else _SHARED_SLOT

    def _sample_action(self, slot_index: int, observations: core.Observations, action: FloatArray) -> None:
        if slot_index == _SHARED_SLOT:
            self._streams[_SHARED_SLOT] = self._agent_streams[0]
        self._check_status(self._slots.act(_SLOT_INDICES[slot_index], observations, action))
        if slot_index == _SHARED_SLOT:
            self._agent_streams[0] = self._streams[_SHARED_SLOT]

    def _allocate_parameters(self, observation: Array) -> FloatArray | None:
        """Allocate a row for the parameters of the policy's distribution, if a rollout will need them."""
        if self._learners.rollout_learner is None:
            return None
        output_count = self._policy.observation_encoder.count_outputs(observation)
        return np.empty((1, output_count + self._slots.kernel.extra_parameter_count))

    def _compute_log_probability(
        self, observation: Array, mask: BoolArray | None, sample: FloatArray, parameters: FloatArray | None
    ) -> float:
        """Return ln π(sample | observation) for the current θ, and write the parameters of π to `parameters`."""
        log_probabilities = np.empty(1)
        observations = self._policy.observation_encoder.to_kernel(observation, mask)
        status = self._policy.kernel_backend.query_slots.run_query(
            observations, samples=sample, log_probabilities=log_probabilities, probabilities=parameters
        )
        self._check_status(status)
        return float(log_probabilities[0])

    def _resample_record(self, record: DecisionRecord) -> tuple[DecisionRecord, int]:
        """Return `record` as a sample of the current policy, and the number of times to learn from it.

        That number is the clipped importance weight, rounded by systematic resampling: the remainder is carried to the
        next decision. This has less variance than independent rounding, and needs no random stream.
        """
        parameters = self._allocate_parameters(record.observation)
        log_probability = self._compute_log_probability(record.observation, record.mask, record.sample, parameters)
        if log_probability == record.log_probability:
            return record, 1
        weight = math.exp(min(log_probability - record.log_probability, _LOG_MAX_IMPORTANCE_WEIGHT))
        update_count, self._weight_remainder = divmod(self._weight_remainder + weight, 1)
        return record._replace(parameters=parameters, log_probability=log_probability), int(update_count)

    def _add_to_counters(self, episode_count: int) -> None:
        """Add `episode_count` episodes of one step to the learner's counters."""
        self._learners.counters["episodes"] += episode_count
        self._learners.counters["steps"] += episode_count

    def _learn_step(self, record: DecisionRecord, reward: float) -> int:
        """Pass `record` to the algorithm as a terminated episode, and return a status."""
        rollout_learner = self._learners.rollout_learner
        encoder = self._policy.observation_encoder
        rewards = np.array([reward])
        if rollout_learner is None:
            observations = encoder.to_kernel(record.observation, record.mask, None, record.critic_state)
            return self._slots.replay_episode(observations, record.sample, rewards, None, 1.0)
        # A replay would recompute the distribution from the current θ, so the step record is restored instead.
        slot_index = self._get_slot_index()
        if isinstance(rollout_learner, PPOLearner):
            rollout_learner.unlink_slots([slot_index])  # A paused lane of `train` may have the same index.
        output_count = encoder.count_outputs(record.observation)
        status = self._learners.update_if_due()  # A failed or interrupted update may have left the rollout full.
        return status or self._slots.end_restored_step(slot_index, self._build_step(record, rewards), output_count)

    def _build_step(self, record: DecisionRecord, rewards: FloatArray) -> dict[str, Array]:
        """Return the fields of the kernel's step record."""
        assert record.parameters is not None
        is_tabular = self._policy.kernel_backend.feature_kind == Kind.TABULAR
        step = {
            "rewards": rewards,
            "discounts": np.ones(1),
            "indices": record.observation if is_tabular else np.array([record.observation.shape[1]]),
            "actions": record.sample if self._policy.action_mapper.space else record.sample[0],
            "observations": record.observation.reshape(1, -1),
            "parameters": record.parameters,
        }
        return step if record.mask is None else step | {"masks": record.mask}

    def _check_status(self, status: int) -> None:
        if status < 0:
            self._learners.raise_for_status(status, self._learners.counters["episodes"][0])

    def get_state(self) -> dict[str, Any]:
        records = [record for record in self.records.values() if record is not None]
        return {
            "next_id": self._next_id,
            "weight_remainder": self._weight_remainder,
            "stream": self._streams[_CONCURRENT_SLOT].copy(),
            "ids": np.array(list(self.records), np.int64),
            "has_record": np.array([record is not None for record in self.records.values()], bool),
            "records": serialize_records(records),
        }

    def restore_state(self, saved: Mapping[str, Any]) -> None:
        """Validate and restore the result of `get_state`."""
        self._next_id = validation.validate_count("next_id", saved["next_id"], 0, NO_LIMIT)
        self._weight_remainder = validation.validate_number("weight_remainder", saved["weight_remainder"], 0, 1)
        restore_arrays({"stream": self._streams[_CONCURRENT_SLOT]}, saved)
        ids = validation.validate_indices("ids", saved["ids"], self._next_id, (None,))
        validation.validate_distinct("ids", ids)
        has_record = validation.validate_flags("has_record", saved["has_record"], ids.shape)
        records = deserialize_records(
            saved["records"], int(has_record.sum()), self._learners, self._slots.kernel.extra_parameter_count
        )
        self.records = dict.fromkeys(ids.tolist())
        self.records.update(zip(ids[has_record].tolist(), records, strict=True))
