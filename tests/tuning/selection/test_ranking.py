import pytest
import torch

from squall.trainers.models import MODELS
from squall.tuning.selection.ranking import TokenSample, rank_frames, sample_tokens


def make_sample(scene, probabilities=(0.6, 0.4, 0)):
    """Return a frame whose tokens all equal the unit vector of `scene`."""
    tokens = torch.eye(8)[scene].expand(20, -1)
    return TokenSample(tokens.half(), torch.tensor([probabilities] * 20))


def test_each_scene_is_selected_before_any_repeats():
    scenes = [0] * 6 + [1] * 3 + [2]
    indices = rank_frames(list(map(make_sample, scenes)), [], 20)
    assert [scenes[index] for index in indices[:3]] == [0, 1, 2]
    assert sorted(indices) == list(range(10))


def test_scene_of_an_earlier_round_is_not_repeated():
    assert rank_frames(list(map(make_sample, [0, 0, 0, 1])), [make_sample(0)], 1) == [3]


@pytest.mark.parametrize(
    ("common", "informative"),
    [((0.99, 0.01, 0), (0.6, 0.4, 0)), ((0.9, 0.1, 0), (0.1, 0, 0.9))],
    ids=["uncertain", "rare"],
)
def test_informative_frame_ranks_first(common, informative):
    samples = [make_sample(scene, common) for scene in range(7)]
    assert rank_frames([*samples, make_sample(7, informative)], [], 1) == [7]


@pytest.mark.parametrize("wrapper", ["frozen", "hrda"])
def test_tokens_of_a_wrapped_network_have_class_probabilities(wrapper):
    settings = MODELS.parse_settings({"name": wrapper, "network": "tiny"})
    network = MODELS.build_network(settings, 3, pretrained=False).eval()
    tokens, probabilities = sample_tokens(network, torch.rand(1, 3, 64, 96))
    assert len(tokens) > 1 and probabilities.shape == (len(tokens), 3)
    torch.testing.assert_close(probabilities.sum(1), torch.ones(len(tokens)))
