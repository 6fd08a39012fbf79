import numpy as np
import pytest

from squall.envs import CurriculumEnv
from squall.envs.observation.agreement import compute_soft_iou
from squall.trainers.core.errors import InputError
from support import TINY, make_tiny_config

NIGHT, FOG = TINY["targets"]
TARGETS = [NIGHT | {"labelled": {"scenes": 4, "offset": 30}}]
FROZEN = {"cache_features": True, "model": {"name": "frozen", "network": TINY["model"]}}


@pytest.mark.parametrize("changes", [{}, FROZEN], ids=["pixels", "tokens"])
def test_reward_scores_frames_that_are_held_out_by_default(changes):
    config = make_tiny_config(targets=TARGETS, reward="labelled-iou", retention="none", **changes)
    env = CurriculumEnv(config)
    env.reset(seed=0)
    reward = env.step(None)[4]["vector_reward"]
    assert [entry.name for entry in env.data.held_out["night"].frames.entries] == ["scene-33"]
    assert len(env.data.labelled["night"].frames) == 3
    (crops,) = env.observer.reward._batches
    assert reward.any()
    assert np.allclose(reward, compute_soft_iou(env.trainer.student, crops.images, crops.labels))
    assert config.model_copy(update={"labelled_holdout": 0.5}).holdout_fraction == 0.5


def test_every_stage_needs_labelled_frames():
    with pytest.raises(InputError, match="'labelled-iou' needs `labelled` frames for fog"):
        make_tiny_config(targets=[*TARGETS, FOG], reward="labelled-iou")
