"""Collection of the expert's labels, in episodes that either the expert or the clone controls."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from .._jit.parameters import to_interpreter_argument
from .._runtime.env_spec import EnvSpec
from .._runtime.heuristics import PythonHeuristic
from .._runtime.streams import make_key
from .._spaces.actions import Action, create_discrete_actions
from .._spaces.observations import Observation
from .._utils.model import bind_arguments
from .._utils.validation import Array, BoolArray, FloatArray
from ..evaluation import PolicyOrHeuristic, evaluate
from ..policies import GaussianPolicy, Policy, StateActionSoftmax
from .dataset import Dataset


class Labeler:
    """A heuristic for `evaluate` that records the expert's label at each step, and acts as the expert or the clone.

    The expert is called while the environment is in the observed state, so it may also read the model's own variables.
    """

    def __init__(self, env_spec: EnvSpec, expert: PolicyOrHeuristic, clone: Policy, rng: np.random.Generator) -> None:
        self._env_spec = env_spec
        self._expert = expert if isinstance(expert, Policy) else _wrap_function(expert, env_spec, make_key(rng))
        self._clone = clone
        self._rng = rng
        self._has_candidates = isinstance(clone, StateActionSoftmax)
        self._logit_count = env_spec.actions.mask_size
        self._continuous_flags = env_spec.actions.continuous_flags
        self._group_offsets = env_spec.actions.group_offsets

    def collect_dataset(self, step_count: int, *, follows_expert: bool) -> Dataset:
        """Take `step_count` steps from the start of a new episode, and return them with the expert's labels."""
        self._follows_expert = follows_expert
        self._inputs: list[Array] = []
        self._targets: list[FloatArray] = []
        self._masks: list[BoolArray] = []
        evaluate(self._env_spec.as_borrowed(), self, steps=step_count, rng=self._rng)  # type: ignore[call-overload]
        if self._has_candidates:
            targets = np.concatenate(self._targets)[:, None]
            masks = np.concatenate(self._masks)[:, None]
            row_counts = np.array([len(rows) for rows in self._inputs])
            return Dataset(np.concatenate(self._inputs), targets, masks, row_counts, None)
        row_counts = np.ones(len(self._inputs), np.int64)
        group_sizes = self._env_spec.actions.group_sizes
        return Dataset(np.array(self._inputs), np.array(self._targets), np.array(self._masks), row_counts, group_sizes)

    def __call__(self, observation: Observation, mask: ArrayLike | None = None) -> Action:
        # The expert is called last, because it may modify its arguments.
        inputs = np.array(self._clone.encode(observation))
        logit_count = len(inputs) if self._has_candidates else self._logit_count
        if not logit_count:
            mask = None
        allowed = np.ones(logit_count, bool) if mask is None else np.array(mask, bool)
        clone_action = None if self._follows_expert else self._clone.act(observation, mask, rng=self._rng)
        expert_action, target = self._query_expert(observation, mask, logit_count)
        self._inputs.append(inputs)
        self._targets.append(target)
        self._masks.append(allowed)
        return expert_action if self._follows_expert else clone_action

    def _query_expert(
        self, observation: Observation, mask: ArrayLike | None, logit_count: int
    ) -> tuple[Action, FloatArray]:
        """Return the expert's action, and the step's entries of `Dataset.targets`."""
        expert = self._expert
        if isinstance(expert, Policy):
            action = expert.act(observation, mask, rng=self._rng) if self._follows_expert else None
            probabilities = expert.probabilities(observation, mask) if logit_count else np.zeros(0)
            means = expert.mean(observation) if isinstance(expert, GaussianPolicy) else np.zeros(0)
            return action, np.concatenate([probabilities, means])
        if self._env_spec.has_variable_candidates:
            expert.set_actions(create_discrete_actions(logit_count))
        action, sample = expert(observation, mask)
        sample = np.atleast_1d(sample)
        target = np.concatenate([np.zeros(logit_count), sample[self._continuous_flags]])
        if logit_count:
            choices = sample[~self._continuous_flags].astype(np.int64) - self._clone.action_mapper.first_action
            target[self._group_offsets + choices] = 1
        return action, target


def _wrap_function(expert: Callable[..., object], env_spec: EnvSpec, seed: Array) -> PythonHeuristic:
    """Return a wrapper that passes `expert` the optional arguments that `evaluate` would."""
    if not env_spec.is_native:
        return PythonHeuristic(expert, env_spec.actions, env_spec.is_simulation or bool(env_spec.masks), seed)
    backend = env_spec.env.kernel_backend
    parameters = to_interpreter_argument(backend.parameter_values)
    function = getattr(expert, "py_func", expert)
    roles = bind_arguments("heuristic", function, backend.sizes.list_available_arguments(parameters is not None))
    keywords = {name: parameters for name, role in roles.items() if role == "parameters"}
    return PythonHeuristic(partial(function, **keywords), env_spec.actions, backend.has_masks, seed)
