"""The `squall` retention: expert storage, naming and routing."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from squall.trainers.core.errors import InputError
from squall.trainers.core.seeding import make_rng
from squall.trainers.data.batches import to_image_tensor
from squall.trainers.data.dataset import open_data
from squall.trainers.data.synthetic.scenes import draw_scene
from squall.trainers.data.synthetic.weather import render_weather
from squall.trainers.model import Model
from squall.trainers.models.copies import frozen_copy
from squall.trainers.retention.experts.domain_statistics import estimate_statistics_weight
from squall.trainers.retention.experts.low_rank import compress_deltas, expand_delta
from squall.trainers.retention.experts.predictor import CLEAR_EXPERT, build_predictor, list_experts
from squall.trainers.retention.experts.restyling import match_local_moments, split_amplitude_ratio
from squall.trainers.training.networks import build_network
from squall.trainers.training.source_trainer import SourceTrainer
from squall.trainers.training.trainer import Trainer
from support import CPU, TINY, VAL, advance_stage, assert_identical, make_tiny_config

NIGHT, FOG = TINY["targets"]


def train_stages(config, data):
    """Return the model after each stage."""
    trainer, models = Trainer(config, data, build_network(config, False), 0), []
    while not trainer.finished:
        while not trainer.stage_finished:
            trainer.train_step(None)
        advance_stage(trainer)
        models.append(trainer.get_model())
    return models


def train_model(path, **changes):
    """Train with `retention: squall`, save the model to `path`, and load it again."""
    config = make_tiny_config(**{"retention": "squall", "steps": 1} | changes)
    train_stages(config, open_data(config)[0])[-1].save(path)
    return Model.load(path, "cpu")


@pytest.fixture(scope="module")
def trained():
    """The scoring data, and the models after night and after fog."""
    config = make_tiny_config(
        retention="squall",
        model={"name": "tiny", "channels": 16},
        source={"scenes": 40, "val": VAL},
        targets=[target | {"scenes": 40} for target in (NIGHT, FOG)],
        steps=2,
    )
    data, scoring = open_data(config)
    return scoring, train_stages(config, data)


def count_elements(state):
    return sum(x.numel() if torch.is_tensor(x) else count_elements(x) for x in state.values())


def route_image(model, image):
    return model.predictor.get_top_expert(model.predictor.route_image(image))


def test_later_stage_does_not_change_earlier_domain(trained):
    scoring, (first, second) = trained
    image = scoring.targets["night"][0].image
    logits = first.predictor.compute_logits(image)
    assert logits.equal(second.predictor.compute_logits(image))
    assert not logits.equal(first.network(to_image_tensor(image[None], CPU))[0])


@pytest.mark.parametrize("value", [0, 0.5])
def test_upgrade_setting_is_rejected(value):
    with pytest.raises(InputError, match="`upgrade` was removed"):
        make_tiny_config(retention={"name": "squall", "upgrade": value})


def test_each_expert_fits_in_the_budget(trained):
    for domain_count, model in enumerate(trained[1], 1):
        size = sum(parameter.numel() for parameter in model.network.parameters())
        assert 0.05 * size < count_elements(model.memory) / domain_count <= 0.1 * size


def test_val_images_route_to_their_domain_and_noise_to_general(trained):
    scoring, (_, model) = trained
    images = [frames[0].image for frames in (scoring.source, *scoring.targets.values())]
    images.append(np.random.default_rng(0).integers(256, size=images[0].shape, dtype=np.uint8))
    assert [route_image(model, image) for image in images] == ["clear", "night", "fog", "general"]


@pytest.mark.parametrize(
    ("weather", "expected", "min_count"),
    # At a width of 64, rain streaks are thinner than a pixel and resemble a low-contrast camera.
    [("snow", "general", 21), ("fog", "general", 21), ("rain", "general", 18), (None, "clear", 21)],
)
def test_unseen_weather_routes_to_general(trained, weather, expected, min_count):
    night_model, experts = trained[1][0], []
    for seed in range(500, 524):
        image, _, depth, lamps = draw_scene(make_rng(seed), 64)
        if weather:
            image = render_weather(weather, image, make_rng(seed), depth, lamps)
        experts.append(route_image(night_model, image))
    assert experts.count(expected) >= min_count


def test_model_file_contains_every_expert(trained, tmp_path):
    scoring, (_, model) = trained
    model.save(tmp_path / "model.safetensors")
    loaded = Model.load(tmp_path, "cpu")
    assert (loaded.weathers, loaded.experts[2:]) == (("night", "fog"), ("night", "fog"))
    for frames in scoring.targets.values():
        image = frames[0].image
        assert loaded.predictor.compute_logits(image).equal(model.predictor.compute_logits(image))


@pytest.mark.parametrize(
    ("first_retention", "stages", "expected"),
    [
        ("squall", ["fog", "night"], ("fog", "night")),
        ("squall", [["night", "fog"]], ("night", "fog")),
        ("squall", ["night"], ("fog", "night")),
        ("none", ["night"], ("night",)),
    ],
)
def test_experts_keep_their_names_after_start(tmp_path, first_retention, stages, expected):
    start = tmp_path / "first.safetensors"
    train_model(start, retention=first_retention, stages=["fog"])
    model = train_model(tmp_path / "second.safetensors", start=str(start), stages=stages)
    assert model.experts == ("general", "clear", *expected)
    for name, expert in zip(expected, list_experts(model.memory)[2:], strict=True):
        assert (expert["signature"]["mean"][:3].mean() < 0.4) == (name == "night")
    assert set(model.memory["changes"]) >= set(model.predictor.delta_keys) - {"-1"}


def test_target_named_like_a_built_in_expert_gets_a_suffix(tmp_path):
    targets = [NIGHT | {"name": "clear"}, FOG | {"name": "brume/été"}]
    model = train_model(tmp_path / "model.safetensors", targets=targets)
    assert model.experts == ("general", "clear", "clear-2", "brume/été")


@pytest.mark.parametrize(
    ("indices", "domains", "expected"),
    [
        ([2, 3], ("night", "fog"), ("night", "fog")),
        ([3, 3, 2], ("fog", "night"), ("fog-2", "fog", "night")),
        ([3, 2, 3], ("fog", "night"), ("fog-2", "night", "fog")),
        ([2], ("fog", "night"), ("night",)),
    ],
)
def test_names_are_inferred_for_format_2_files(trained, tmp_path, indices, domains, expected):
    model = trained[1][1]
    experts = [copy.copy(list_experts(model.memory)[index]) for index in [0, 1, *indices]]
    for expert in experts[2:]:
        del expert["name"]
    memory = model.memory | {"experts": {str(i): expert for i, expert in enumerate(experts)}}
    replace(model, memory=memory, weathers=domains).save(tmp_path / "model.safetensors")
    assert Model.load(tmp_path, "cpu").experts[2:] == expected


def test_low_rank_delta_is_stored_exactly():
    deltas = {
        "wide": (torch.randn(8, 2) @ torch.randn(2, 36)).view(8, 4, 3, 3),
        "tall": torch.randn(30, 2) @ torch.randn(2, 10),
        "bias": torch.randn(8),
    }
    compressed = compress_deltas(deltas, budget=2 * (44 + 40) + 8)
    assert count_elements(compressed) == 176
    for name, delta in deltas.items():
        assert_close(expand_delta(compressed[name], delta), delta, atol=1e-4, rtol=0)


def test_detail_beyond_coarse_contrast_is_added_not_amplified():
    ratio = torch.full((1, 1, 16, 9), 0.6)
    ratio[..., 8, 8], ratio[..., 7, 7] = 1.0, 0.3
    gain, added_fraction = split_amplitude_ratio(ratio, torch.ones(()))
    assert [gain[0, 0, 8, 8], added_fraction[0, 0, 8, 8]] == pytest.approx([0.6, 0.8])
    assert [gain[0, 0, 7, 7], added_fraction[0, 0, 7, 7]] == pytest.approx([0.3, 0])


def test_local_matching_transfers_mean_and_contrast():
    source = torch.rand(1, 3, 8, 8)
    target = 0.2 * source + torch.tensor([0.1, 0.3, 0.5]).view(3, 1, 1)
    assert_close(match_local_moments(source, target, 1), target, atol=1e-4, rtol=0)


def test_clear_expert_keeps_source_weights_if_adaptation_lowers_miou(tiny_data):
    config = make_tiny_config(retention="squall", source_steps=40, optimizer={"learning_rate": 0.5})
    network = build_network(config, False)
    SourceTrainer(config, tiny_data, network).train_steps(40)
    expected = frozen_copy(network).state_dict()
    trainer = Trainer(config, tiny_data, network, 0)
    trainer.train_step(None)
    clear_network = trainer.get_model().predictor.build_expert_network(CLEAR_EXPERT)
    assert_identical(clear_network.state_dict(), expected)


def test_equally_likely_experts_are_blended(trained):
    scoring, (_, model) = trained
    memory = copy.deepcopy(model.memory)
    memory["experts"]["3"]["signature"] = memory["experts"]["2"]["signature"]
    predictor = build_predictor(model.network, memory)
    assert predictor.route_image(scoring.targets["night"][0].image) == (0, 0, 0.5, 0.5)
    night, fog, blended = (
        predictor.build_blended_network(weights).encoder[0][1].running_mean
        for weights in ((0, 0, 1, 0), (0, 0, 0, 1), (0, 0, 0.5, 0.5))
    )
    assert_close(blended, (night + fog) / 2)


def test_clear_images_of_another_camera_route_to_clear(trained):
    scoring, (_, model) = trained
    tint = torch.tensor([0.8, 0.9, 0.85]).view(3, 1, 1)
    for frame in scoring.source:
        faded = to_image_tensor(frame.image[None], CPU).lerp(torch.tensor(0.5), 0.2) * tint
        assert model.predictor.compute_routing_weights(faded).tolist() == [0, 1, 0, 0]


def test_statistics_weight_is_higher_for_a_uniform_domain(trained):
    network, noise = trained[1][0].network, torch.rand(8, 1, 3, 32, 32)
    uniform, varied = 5 + noise, noise + 5 * torch.tensor([1.0, -1] * 4).view(8, 1, 1, 1, 1)
    assert estimate_statistics_weight(network, uniform) > 0.5
    assert estimate_statistics_weight(network, varied) < 0.3
