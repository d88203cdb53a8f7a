"""The `Sweep` class, which holds the results of `fastpg.sweep`."""

# Unquoted, a type from an optional package would break inspect.signature.
# ruff: noqa: UP037

import warnings
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from .._runtime.metric_recorder import MetricRecorder, resolve_metric_names
from .._runtime.probe import begin_call
from .._runtime.session import RunSession
from .._storage import archive
from .._storage.components import serialize_component
from .._storage.migrations import sweep_format_1
from .._storage.sweeps import serialize_arguments, serialize_feature_maps
from .._utils import validation
from .._utils.formatting import format_count
from .._utils.validation import Array, BoolArray, FloatArray
from ..agent import Agent
from ..algorithms import PPO, ActorCritic, Algorithm, TrustRegion
from ..errors import Status, TrainingError, create_error
from ..policies import Policy
from ..runs import Run
from .outcomes import add_missing_weights
from .state import SweepState
lazy from .frames import to_frame
lazy from .plots import plot_sweep
lazy from .summary import Summary, summarize_sweep

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes


class Sweep:
    """The learning curves and final parameters of every run of `fastpg.sweep`.

    Arrays are indexed by ``[algorithm, run, ...]``, where the second index is the position of the run in `runs`.
    Methods take the index or name of an algorithm and the number of a run. The position and the number are equal
    unless `sweep` received a list of run numbers.

    Attributes
    ----------
    runs : ndarray of int of shape (n_runs,)
        Run numbers.
    done : ndarray of bool of shape (n_algorithms, n_runs)
        Whether each run has finished. All entries are True unless the sweep was interrupted.
    seconds : float
        Wall-clock training time, including the time before any checkpoint from which the sweep resumed.

    See Also
    --------
    sweep : Train several algorithms with many seeds.

    Examples
    --------
    >>> study = fastpg.sweep("CartPole-v1", fastpg.Reinforce(1e-4), runs=4, episodes=20, rng=0)
    >>> np.array_equal(study.replay(0, 3).policy.theta, study.theta[0, 3])
    True
    """

    def __init__(self, state: SweepState, seconds: float = 0.0) -> None:
        self.state = state
        """The internal state.

        :meta private:
        """
        self.runs = state.runs
        self.done = state.done
        self.seconds = seconds

    @property
    def returns(self) -> FloatArray:
        """The learning curves, of shape (n_algorithms, n_runs, n_bins).

        Each entry is a mean over one bin of `every` episodes or steps, and `axis` states which quantity is averaged.
        Entries are NaN from the bin in which a run failed or was interrupted.
        """
        return self.state.outcome.rewards if self._is_continuing else self.state.outcome.returns

    @property
    def axis(self) -> str:
        """The meaning of an entry of `returns`: "episodes", "steps" or "rewards".

        - "episodes": the mean return of `every` episodes. This applies if `sweep` received `episodes`.
        - "steps": the mean return of the episodes that end in a bin of `every` steps.
        - "rewards": the mean reward per step in a bin of `every` steps, on a continuing task.
        """
        return "rewards" if self._is_continuing else self.state.plan.axis

    @property
    def bin_sizes(self) -> FloatArray:
        """The number of episodes or the duration in each bin of `returns`, or 1 if all bins have the same size.

        :meta private:
        """
        if self.axis == "steps":
            return self.state.outcome.episode_counts
        return self.state.outcome.durations if self.axis == "rewards" else np.broadcast_to(1.0, self.returns.shape)

    @property
    def _is_continuing(self) -> bool:
        return bool(self.state.outcome.rewards.size) and not self.state.outcome.episodes.any()

    @property
    def theta(self) -> Any:
        """The final θ of each run, of shape ``(n_algorithms, n_runs, *theta.shape)``.

        If the policies of the algorithms differ in shape, the value is a tuple of one array per algorithm, which
        supports the same indexing.
        """
        return self.state.outcome.theta

    @property
    def snapshots(self) -> Any:
        """The θ of each run at the start and after each bin, or None unless `sweep` received ``snapshots=True``.

        The shape is ``(n_algorithms, n_runs, n_bins + 1, *theta.shape)``. Like `theta`, the value is a tuple of arrays
        if the policies differ in shape.
        """
        return self.state.outcome.snapshots if self.state.plan.snapshots else None

    @property
    def failed(self) -> BoolArray:
        """A mask of shape (n_algorithms, n_runs) of the runs that diverged or whose episode never ended.

        The `theta` of a failed run is its last finite value.
        """
        return np.asarray(self.state.outcome.status != Status.OK)

    @property
    def reasons(self) -> Array:
        """The error message of each failed run, and "" for each other run, with shape (n_algorithms, n_runs)."""
        outcome = self.state.outcome
        reasons = np.full(self.failed.shape, "", object)
        for index in map(tuple, np.argwhere(self.failed)):
            status = outcome.status[index]
            rollout_steps = getattr(self.algorithms[index[0]], "rollout_steps", None)
            if status == Status.BAD_UPDATE and rollout_steps:
                location = f"in update {outcome.steps[index] // rollout_steps - 1}"
            else:
                location = f"in episode {outcome.episodes[index]}"
            reasons[index] = str(create_error(status, location))
        return reasons

    @property
    def steps(self) -> int:
        """The total number of environment steps in all runs."""
        return int(self.state.outcome.steps.sum())

    @property
    def algorithms(self) -> tuple[Algorithm, ...]:
        """The algorithms, in the order of the first axis of the arrays."""
        return self.state.plan.algorithms

    @property
    def names(self) -> tuple[str, ...] | None:
        """The name of each algorithm if `sweep` received a dict, and otherwise None."""
        return self.state.names

    @property
    def seed(self) -> int:
        """The seed that reproduces the sweep when it is passed as `rng`."""
        return self.state.plan.seed

    @property
    def every(self) -> int:
        """The number of episodes or steps in one bin of `returns`."""
        return self.state.plan.every

    def env(self, run: int) -> Any:
        """Return the environment on which a run was trained.

        Parameters
        ----------
        run : int
            Run number.

        Returns
        -------
        NativeEnv or gymnasium.Env
            The environment. A factory function is called again, with the Generator of that run.

        Raises
        ------
        ValueError
            If `run` is negative, or the environment could not be saved and `load` did not receive it as `env`.
        """
        return self.state.plan.create_env_spec(validation.validate_count("run", run, 0)).env

    def policy(self, algorithm: int | str | Algorithm, run: int, snapshot: int | None = None) -> Policy:
        """Return a copy of the latest policy of a run, or of its policy at a snapshot.

        `PPO` and `TrustRegion` update the feature map as well as θ, so an entry of `theta` or `snapshots` is not a
        complete policy. This method pairs θ with the feature map of the same time.

        Parameters
        ----------
        algorithm : int, str or Algorithm
            Index into `algorithms`, one of its elements, or its label in the summary, which is its name if it has one.
        run : int
            Run number.
        snapshot : int, optional
            Index into the snapshots of the run: 0 is the initial policy, and k is the policy after k bins. Negative
            values count from the end. By default, the latest policy is returned.

        Returns
        -------
        Policy
            A new policy, which shares no parameters with the sweep.

        Raises
        ------
        ValueError
            If an argument is out of range, the run has not started, or `snapshot` is given for a sweep without
            snapshots.
        """
        plan, outcome = self.state.plan, self.state.outcome
        algorithm_index = self.state.get_algorithm_index(algorithm)
        run_index = self.state.get_run_index(run)
        index = algorithm_index, run_index
        if not self.done[index] and not outcome.steps[index]:
            raise ValueError(f"run {run} of algorithm {algorithm_index} has no policy: the sweep was stopped before it")
        theta = outcome.theta[index]
        features = self.state.get_features(*index)
        if snapshot is not None:
            if not plan.snapshots:
                raise ValueError(f"snapshot requires a sweep with snapshots=True; got snapshot={snapshot!r}")
            snapshot = validation.validate_count("snapshot", snapshot, -plan.bin_count - 1, plan.bin_count)
            theta = outcome.snapshots[index][snapshot]
            if len(snapshot_features := outcome.snapshot_features[index]):
                features = snapshot_features[snapshot] or features
        with closing(plan.create_setup(algorithm_index, self.runs[run_index], features)) as setup:
            policy = setup.policy.copy()
        policy.theta = theta
        return policy

    def replay(self, algorithm: int | str | Algorithm, run: int) -> Run[Agent]:
        """Repeat one run bit for bit, and record all its episodes.

        Parameters
        ----------
        algorithm : int, str or Algorithm
            Index into `algorithms`, one of its elements, or its label in the summary, which is its name if it has one.
        run : int
            Run number.

        Returns
        -------
        Run
            The result, as from `train` with ``record=True``. For a failed run, it covers the steps up to the failure.

        Raises
        ------
        ValueError
            If an argument is out of range, or the environment or policy could not be saved and `load` did not receive
            it.

        Warns
        -----
        UserWarning
            If the final θ differs from the θ in the sweep.
        """
        plan = self.state.plan
        run_index = self.state.get_run_index(run)
        algorithm_index = self.state.get_algorithm_index(algorithm)
        index = algorithm_index, run_index
        run = self.runs[run_index]
        algorithm = self.algorithms[algorithm_index]
        limits = plan.get_limits(algorithm_index)
        # For algorithms that update the features, the stored feature map is the final one, not the initial one.
        features = None if isinstance(algorithm, PPO | TrustRegion) else self.state.get_features(*index)
        with closing(plan.create_setup(algorithm_index, run, features)) as setup:
            agent = Agent._from_key(setup.policy.copy(), algorithm, plan.derive_run_keys(np.array([run]))[0])
            learners = agent._learners
            begin_call(learners, setup.env_spec, *limits)
            # With metrics, ActorCritic would not use its fast paths, and its rounding would differ from the sweep's.
            names = () if isinstance(algorithm, ActorCritic) else resolve_metric_names(setup.env_spec, ())
            metrics = MetricRecorder(names, setup.env_spec, learners, *limits) if names else None
            session = RunSession(learners, setup.env_spec, *limits, True, agent, in_sweep=True, metrics=metrics)
            with suppress(TrainingError):
                session.run_to_completion()
        if self.done[index] and not self.failed[index] and not np.array_equal(agent.policy.theta, self.theta[index]):
            warnings.warn(
                f"this replay differs from the sweep's run {run}: either the environment is not reproducible, "
                "or the sweep came from another model, machine or version",
                stacklevel=2,
            )
        return session.build_run()

    def summary(self, **options: float) -> Summary:
        """Compute the mean, median and interquartile mean of each algorithm's scores, with confidence intervals.

        The score of a run is its mean over the last part of training. A failed run scores −∞.

        Parameters
        ----------
        **options : dict
            Any of the following.

            last : float, default=0.1
                Fraction of each run, in (0, 1], over which its score is averaged.
            confidence : float, default=0.95
                Confidence level of the intervals, in (0, 1).

        Returns
        -------
        Summary
            An object that prints as a table. It has the arrays `mean`, `median` and `iqm` of shape (n_algorithms,),
            `mean_interval`, `median_interval` and `iqm_interval` of shape (n_algorithms, 2), `scores` of shape
            (n_algorithms, n_runs), and the methods `difference` and `to_dict`.

        Raises
        ------
        ValueError
            If `last` or `confidence` is out of range.
        """
        return summarize_sweep(self, **options)

    def to_frame(self) -> "pandas.DataFrame":
        """Return the learning curves as a long-format table, with one row per algorithm, run and bin.

        Returns
        -------
        pandas.DataFrame
            A table with these columns:

            - ``algorithm`` (the index), ``label`` (the name, if it has one), ``method`` (the class name) and one
              column per hyperparameter. A hyperparameter with the name of another column gets the prefix
              ``hyperparameter_``.
            - ``run``: the run number.
            - ``episode`` or ``step``: the count at the end of the bin.
            - ``return`` or ``reward``: the entry of `returns`.
            - ``failed`` and ``reason``, which are set in every row of a failed run.

        Raises
        ------
        ImportError
            If pandas is not installed.
        """
        return to_frame(self)

    def plot(self, *kind: Any, **options: Any) -> "Axes":
        """Plot the learning curves, or the final score against a hyperparameter.

        Each line is a statistic over the runs. Failed runs count as −∞, and the plot shows their number. Where they
        make the statistic −∞, a dotted line shows the statistic of the other runs. The lines differ in their dashes
        and markers as well as in color. The legend is below the axes, and states what the bands show.

        Parameters
        ----------
        *kind : str, default="curves"
            Either "curves", or the name of the hyperparameter for the x axis, such as "alpha" or "gamma".
        **options : dict
            Any of the following.

            ax : matplotlib.axes.Axes, optional
                Axes to draw on. By default, a new figure is created, 3.3 inches wide for one column of a paper.
            statistic : {"mean", "median", "iqm"}, default="mean"
                Statistic over the runs. "iqm" is the interquartile mean.
            confidence : float, optional
                Confidence level of a band around the statistic. By default, the band spans the 10th to the 90th
                percentile of the runs.
            last : float, default=0.1
                Fraction of each run over which its score is averaged, in a plot against a hyperparameter.
            points : int, default=250
                Maximum number of points in a learning curve. Adjacent bins are averaged.
            labels : sequence of str, optional
                Legend entry of each line. By default, the names of the algorithms, or the hyperparameters that
                differ.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that contain the plot.

        Raises
        ------
        ValueError
            If an option is invalid, or `kind` is not a hyperparameter of every algorithm.
        ImportError
            If Matplotlib is not installed.
        """
        return plot_sweep(self, *kind, **options)

    def save(self, path: archive.FilePath) -> None:
        """Write the sweep to an .npz file that `fastpg.load` reads.

        Functions and Gymnasium instances that were passed as `env` or `policy` are not saved.

        Parameters
        ----------
        path : str or path-like
            Destination. An existing file is replaced atomically.

        Raises
        ------
        OSError
            If the file cannot be written.
        """
        plan, outcome = self.state.plan, self.state.outcome
        tree = {
            "kind": "sweep",
            "settings": plan.settings,
            "algorithms": [serialize_component(algorithm) for algorithm in plan.algorithms],
            "given": serialize_arguments(env=plan.env, policy=plan.policy),
            "axis": plan.axis,
            "identity": self.state.identity,
            "problem": self.state.legacy_identity,
            "runs": self.runs,
            "outcome": {
                "returns": outcome.returns,
                "rewards": outcome.rewards,
                "theta": outcome.theta,
                "snapshots": outcome.snapshots,
                "status": outcome.status,
                "episodes": outcome.episodes,
                "steps": outcome.steps,
                "features": serialize_feature_maps(outcome.features),
                "snapshot_features": serialize_feature_maps(outcome.snapshot_features),
                "durations": outcome.durations,
                "episode_counts": outcome.episode_counts,
                "failed": self.failed,
            },
            "done": self.done,
            "paused": [[*index, paused] for index, paused in self.state.paused.items()],
            "seconds": self.seconds,
        }
        archive.write_archive(path, tree | ({"names": self.names} if self.names else {}))

    def __getstate__(self) -> dict[str, Any]:
        return {
            "_plan": self.state.plan,
            "runs": self.runs,
            "_outcome": self.state.outcome,
            "done": self.done,
            "seconds": self.seconds,
            "_identity": self.state.identity,
            "_paused": self.state.paused,
            "_problem": self.state.legacy_identity,
        } | ({"_names": self.names} if self.names else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_identity" not in state:
            state = sweep_format_1.upgrade_sweep_pickle(state)
        self.runs = state["runs"]
        self.done = state["done"]
        self.seconds = state["seconds"]
        self.state = SweepState(
            plan=state["_plan"],
            runs=self.runs,
            outcome=add_missing_weights(state["_outcome"], state["_plan"]),
            done=self.done,
            identity=state["_identity"],
            paused=state["_paused"],
            legacy_identity=state.get("_problem"),
            names=state.get("_names"),
        )

    def __repr__(self) -> str:
        algorithm_count, run_count = self.failed.shape
        parts = [
            f"{format_count(algorithm_count, 'algorithm')} × {format_count(run_count, 'run')}",
            format_count(self.steps, "step"),
            f"{self.failed.sum():,} failed",
        ]
        if not self.done.all():
            parts.append(f"{(~self.done).sum():,} unfinished")
        return f"<Sweep: {', '.join(parts)}>"
