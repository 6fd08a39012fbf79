"""The time overhead of each retention per step and prediction, and of the environment and agent.

    python benchmarks/overheads.py camvid4 --set data_root=DIR

The arms are interleaved, so drift in the machine's speed affects all equally.
"""

import argparse
import time
from collections import defaultdict
from statistics import median

from squall.agents import AGENTS, run_decision
from squall.envs import CurriculumEnv
from squall.trainers.data.dataset import open_data
from squall.trainers.training.networks import build_network
from squall.tuning.config import load_config

seconds = defaultdict(list)


def wrap_with_timer(name, function):
    def run_timed(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        seconds[name].append(time.perf_counter() - start)
        return result

    return run_timed


def build_env_at_last_stage(config, data):
    env = CurriculumEnv(config, data, build_network(config, pretrained=True))
    env.reset(seed=config.seed)
    for _ in config.schedule[1:]:
        env.trainer.train_step(None)
        env.trainer.end_stage()
        env.trainer.begin_stage()
    return env


def measure_agent_overhead(env):
    """Return the relative overhead over one rollout and update, excluding GM-VAE pre-training."""
    config = env.config
    agent = AGENTS.get_class("heuscm")(config.agent, env.observation_space, 0)
    agent.warmed_up = True
    env.trainer.train_step = wrap_with_timer("steps", env.trainer.train_step)
    observation, start = env.get_observation(), time.perf_counter()
    for _ in range(config.agent.decisions_per_update):
        observation = run_decision(env, agent, observation).next_observation
    return (time.perf_counter() - start) / sum(seconds["steps"]) - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    configs = {
        name: load_config(options.config, [*options.overrides, "agent=heuscm", f"retention={name}"])
        for name in ("none", "paper", "squall")
    }
    cache = configs["none"].cache
    data, _ = open_data(configs["none"], cache and cache / "frames")
    envs = {name: build_env_at_last_stage(config, data) for name, config in configs.items()}
    for _ in range(20):
        for name, env in envs.items():
            wrap_with_timer(f"step {name}", env.trainer.train_step)(None)
    models = {name: env.trainer.get_model() for name, env in envs.items()}
    for frames in data.targets.values():
        for index in range(min(20, len(frames))):
            for name, model in models.items():
                wrap_with_timer(f"predict {name}", model.segment)(frames[index].image)
    for name in list(seconds):
        ratio = median(seconds[name]) / median(seconds[f"{name.split()[0]} none"])
        print(f"{name}: {1000 * median(seconds[name]):.1f} ms, {ratio:.2f}×")
    print(f"state, reward and agent add {measure_agent_overhead(envs['paper']):.1%} to a step")


if __name__ == "__main__":
    main()
