"""Training one policy on the rewards of many runs, because one run has too few decisions."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

from ...agents import AGENTS
from ...agents.heuscm.learning import LearningAgent
from ...agents.heuscm.policy_file import POLICY_FILE
from ...envs.observation.layout import make_observation_space
from ...trainers.core.errors import InputError
from ...trainers.core.outputs import OutputDirectory
from ...trainers.core.settings import compute_digest
from ..config import RunConfig
from ..run.preflight import run_preflight
from ..storage.checkpoints import CheckpointStore
from ..storage.guards import lock_directory, validate_unchanged
from ..storage.identity import RunIdentity, compute_identity
from ..storage.inputs import Fingerprinter
from ..storage.run_directory import (
    CACHE_DIRECTORY,
    SWEEP_FILE,
    RunDirectory,
    load_digest_cache,
    save_digest_cache,
)
from ..storage.working_copy import publish_changes
from ..sweeps.local_ray import ray_session
from .episodes import PracticeRun

RETURNS_FILE = "returns.csv"


def pretrain_policy(
    config: RunConfig,
    run_configs: Sequence[RunConfig],
    path: Path,
    update_count: int,
    actor_count: int | None,
    address: str | None,
) -> None:
    """Train the agent of `config` on episodes of `run_configs`, in the directory `path`.

    Training continues until `update_count`. An update uses one pair of rollouts per actor.
    """
    learner = _build_learner(config)
    with lock_directory(path):
        load_digest_cache(path)
        output, identity = OutputDirectory(path), compute_identity(config)
        runs = _plan_practice_runs(config, run_configs)
        runs_digest = compute_digest([run.identity.key for run in runs])
        cache_directory = config.cache or path / CACHE_DIRECTORY
        checkpoints = CheckpointStore(path / "checkpoints", config)
        state = _load_resume_state(output, checkpoints, identity, runs_digest)
        run_preflight([run.config for run in runs], cache_directory)
        save_digest_cache(path)
        completed, returns = state.get("updates", 0), state.get("returns", [])
        if state:
            learner.load_state_dict(state["agent"])
            _write_outputs(output, learner, returns)
        if completed >= update_count:
            return
        with ray_session(address):
            from .actors import ActorPool

            with closing(ActorPool(runs, cache_directory, actor_count, completed)) as pool:
                for update in range(completed + 1, update_count + 1):
                    pairs = pool.collect_pairs(learner.policy.state_dict())
                    learner.update_policy([rollout for pair in pairs for rollout in pair.rollouts])
                    means = [fmean(r["reward"].mean().item() for r in p.rollouts) for p in pairs]
                    returns += [(update, p.run_index, m) for p, m in zip(pairs, means, strict=True)]
                    state = {"agent": learner.state_dict(), "config": identity.to_stored()}
                    state |= {"updates": update, "practice_runs": runs_digest, "returns": returns}
                    checkpoints.save_state(update, state)
                    _write_outputs(output, learner, returns)
                    publish_changes(path)
                    message = f"update {update} of {update_count}: mean reward {fmean(means):.4f}"
                    print(message, flush=True)


def _plan_practice_runs(config: RunConfig, run_configs: Sequence[RunConfig]) -> list[PracticeRun]:
    """Give each of `run_configs` the agent of `config`, and merge the runs that become equal."""
    fingerprinter, runs = Fingerprinter(), {}
    for run_config in run_configs:
        if not run_config.uses_class_mix:
            raise InputError(f"a practice run of method '{run_config.method.name}' has no ClassMix")
        if run_config.state_columns != config.state_columns:
            raise InputError("all practice runs train one policy, and need equal `state_columns`")
        updated = run_config.model_copy(update={"agent": config.agent})
        identity = compute_identity(updated, fingerprinter)
        runs[identity.key] = PracticeRun(updated, identity)
    return list(runs.values())


def _load_resume_state(
    output: OutputDirectory, checkpoints: CheckpointStore, identity: RunIdentity, runs_digest: str
) -> dict[str, Any]:
    """Load the latest checkpoint. Raise `InputError` if other files would be overwritten."""
    if RunDirectory(output.path).contains_run or (output.path / SWEEP_FILE).exists():
        raise InputError(f"{output.path} contains a run or a sweep; choose another --out")
    if state := checkpoints.load_latest():
        if "updates" not in state:
            raise InputError(
                f"{checkpoints.directory} was not written by `pretrain`; choose another --out"
            )
        changes = identity.compute_changes(RunIdentity.from_stored(state["config"]))
        validate_unchanged(output.path, changes)
        if state.get("practice_runs", runs_digest) != runs_digest:
            raise InputError(
                f"{output.path} was started with another `sweep`, or other configs or data; "
                "repeat the original command, or choose another --out"
            )
        output.register_existing_files([POLICY_FILE])
    elif (output.path / POLICY_FILE).exists():
        raise InputError(f"{output.path} already contains a policy; choose another --out")
    output.validate_writable(POLICY_FILE, RETURNS_FILE)
    return state or {}


def _build_learner(config: RunConfig) -> LearningAgent:
    if not issubclass(agent_class := AGENTS.get_class(config.agent.name), LearningAgent):
        raise InputError(f"agent '{config.agent.name}' has no policy to train; use agent=heuscm")
    # The policy's weights do not depend on the class count or the feature dimension.
    space = make_observation_space(2, 1, config.state_columns)
    return agent_class(config.agent, space, config.seed)  # type: ignore[arg-type]


def _write_outputs(
    output: OutputDirectory, learner: LearningAgent, returns: list[tuple[int, int, float]]
) -> None:
    rows = (f"{update},{run_index},{mean:.5f}\n" for update, run_index, mean in returns)
    with output.stage_files() as staging_directory:
        learner.save_artifacts(staging_directory)
        (staging_directory / RETURNS_FILE).write_text("".join(["update,run,mean_reward\n", *rows]))
