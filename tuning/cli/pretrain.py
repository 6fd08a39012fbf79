"""The `squall pretrain` command."""

from argparse import Namespace

from ...agents.heuscm.policy_file import POLICY_FILE
from ...trainers.core.uris import format_location
from ..config.data_root import uses_data_root
from ..config.key_paths import drop_keys
from ..config.resolver import load_raw_config
from ..pretrain.pretraining import pretrain_policy
from ..storage.output_directory import resolve_config_and_output_directory
from ..sweeps.plan import SweepPlan


def main(options: Namespace) -> None:
    raw_config, directory = resolve_config_and_output_directory(
        options.config, options.overrides, options.out, "policy"
    )
    plans = [SweepPlan(raw_config)]
    for source in options.other_configs:
        other = load_raw_config(source, options.overrides)
        plans.append(SweepPlan(other if uses_data_root(other) else drop_keys(other, "data_root")))
    runs = [run.config for plan in plans for run in plan.expand_runs(*plan.draw_random_samples())]
    config = plans[0].base
    print(f"Pre-training in {format_location(directory)}, on {len(runs)} run(s)", flush=True)
    pretrain_policy(config, runs, directory, options.updates, options.actors, options.address)
    policy_file = format_location(directory / POLICY_FILE)
    print(f"To use the policy: --set agent={config.agent.name} --set agent.policy={policy_file}")
