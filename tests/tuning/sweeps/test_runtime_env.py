from unittest import mock

from ray.actor import ActorClass

from squall.tuning.sweeps.callbacks import build_callbacks, get_tracker_variables
from squall.tuning.sweeps.local_ray import set_environment
from squall.tuning.sweeps.runtime_env import propagate_environment


def test_actors_receive_the_tracker_and_hub_variables_only():
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_BASE_URL": "https://me:p@ss@wandb.invalid/a@b",
        "WANDB_SERVICE": "a socket of the driver",
        "WANDB_API_KEY": "from the environment",
        "HF_TOKEN": "token",
        "OTHER_TOKEN": "other",
    }
    with (
        mock.patch.dict("os.environ", variables, clear=True),
        mock.patch.object(ActorClass, "_remote") as create_actor,
        propagate_environment(),
    ):
        ActorClass._remote(None, runtime_env={"env_vars": {"WANDB_API_KEY": "explicit"}})
    assert create_actor.call_args.kwargs["runtime_env"]["env_vars"] == {
        "WANDB_MODE": "offline",
        "WANDB_BASE_URL": "https://wandb.invalid/a@b",
        "WANDB_API_KEY": "explicit",
        "HF_TOKEN": "token",
    }


def test_offline_wandb_callback_needs_no_api_key(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    entries = [{"name": "wandb", "mode": "offline"}]
    with set_environment(get_tracker_variables(entries)):
        (callback,) = build_callbacks(entries, tmp_path)
        callback.setup()
    assert callback.project == "squall"
