import copy
from itertools import product

import numpy as np
import pytest
import torch

from squall.trainers.core.errors import InputError
from squall.trainers.data.batches import to_image_tensor
from squall.trainers.data.dataset import open_data
from squall.trainers.methods import METHODS, Method
from squall.trainers.methods.parts.class_balance import compute_dice_loss, compute_logit_adjustment
from squall.trainers.methods.recipes import RECIPES
from squall.trainers.model import Model
from squall.trainers.models import resize_maps
from squall.trainers.step import ClassWeighting
from squall.tuning.config.merge import merge_configs
from support import TINY, assert_identical, make_tiny_config, make_trainer
from videos import make_driving_frames, write_video


def make_recipe(name, **settings):
    return TINY["method"] | {"name": name} | settings


@pytest.mark.parametrize(
    ("name", "losses"),
    [
        ("dacs", {"source", "mix"}),
        ("mic", {"source", "feature_distance", "mix", "masked"}),
        ("squall", {"source", "mix", "target"}),
        ("squall+mic", {"source", "mix", "masked", "target"}),
        ("vblc+mic", {"source", "feature_distance", "boosted_mix", "mix", "masked"}),
    ],
)
def test_recipe_selects_the_loss_terms(tiny_data, name, losses):
    assert set(make_trainer(tiny_data, method=make_recipe(name)).train_step(None).losses) == losses


def test_mic_combines_with_refign(paired_data):
    combined, mic = (
        make_trainer(paired_data, method=method).train_step(None)
        for method in (
            make_recipe("mic+refign", reference_share=0, mask_grid=4),
            make_recipe("mic"),
        )
    )
    assert "masked" in combined.losses
    assert not combined.pseudo.probabilities.equal(mic.pseudo.probabilities)
    assert make_tiny_config(method="mic+refign").needs_references


def test_only_recipes_can_be_combined():
    with pytest.raises(InputError, match="'advent' is not a self-training recipe"):
        METHODS.get_class("mic+advent")


@pytest.mark.parametrize(("first", "second"), list(product(RECIPES, repeat=2)))
def test_combined_recipe_has_the_defaults_of_the_first(first, second):
    name = f"{first}+{second}"
    values = {key: METHODS.parse_settings(key).model_dump() for key in (first, second, name)}
    assert values[name] == values[second] | values[first] | {"name": name}
    assert METHODS.parse_settings(values[name]) == METHODS.parse_settings(name)


@pytest.mark.parametrize(
    ("method", "key"),
    [
        ({"name": "squall", "mask_ratio": 0.5}, "mask_ratio"),
        ({"name": "mic", "dice": 1}, "dice"),
        ({"name": "squall", "rounds": 10**9}, "rounds"),
        ({"name": "mic", "mask_grid": 10**9}, "mask_grid"),
        ({"name": "dacs", "ignored_rows": [10**30, 0]}, "ignored_rows"),
        ({"name": "dacs", "logit_adjustment": 1e39}, "logit_adjustment"),
        ({"name": "daformer", "rare_class_temperature": 1e-320}, "rare_class_temperature"),
        ({"name": "daformer", "feature_distance": 1e39}, "feature_distance"),
        ({"name": "advent", "discriminator_rate": 1e39}, "discriminator_rate"),
    ],
)
def test_unknown_or_out_of_range_setting_is_rejected(method, key):
    with pytest.raises(InputError, match=key):
        make_tiny_config(method=method)


def test_changing_the_recipe_drops_settings_that_it_lacks():
    base = {"method": {"name": "squall", "rounds": 1, "jitter": 0.1}}
    assert merge_configs(base, {"method": "mic"})["method"] == {"name": "mic", "jitter": 0.1}


class MethodWithoutTrainStep(Method):
    pass


def test_method_without_train_step_is_rejected(tiny_data):
    with pytest.raises(InputError, match="must define train_step"):
        make_trainer(tiny_data, method=f"{__name__}:MethodWithoutTrainStep")


def test_dice_loss_matches_the_equation():
    logits = (
        torch.tensor([[0.8, 0.2, 0.0], [0.4, 0.6, 0.0], [0.5, 0.5, 0.0]]).log().T[None, :, None]
    )
    loss = compute_dice_loss(logits, torch.tensor([[[0, 1, 255]]]), None)
    # The third class is absent, and the third pixel ignored.
    assert loss.item() == pytest.approx(1 - (2.6 / 3.2 + 2.2 / 2.8) / 2)


def test_logit_adjustment_favours_rare_classes_but_not_absent_ones():
    offsets = compute_logit_adjustment(np.array([0.8, 0.2, 0]), 0.5)
    assert offsets - offsets[0] == pytest.approx([0, np.log(2), 0])


@pytest.mark.parametrize("retention", ["none", "paper", "squall"])
def test_logit_offsets_shift_saved_predictions_only(tiny_data, tmp_path, retention):
    action, logits = np.linspace(-1, 1, 11), []
    for strength, weighting in ((0, ClassWeighting()), (0.5, ClassWeighting(logit_offsets=action))):
        method = make_recipe("mic", logit_adjustment=strength)
        trainer = make_trainer(tiny_data, method=method, retention=retention)
        for _ in range(2):
            trainer.train_step(None, weighting)
        trainer.get_model().save(tmp_path / f"{strength}.safetensors")
        model = Model.load(tmp_path / f"{strength}.safetensors", "cpu")
        logits.append(model.predictor.compute_logits(tiny_data.targets["night"][0].image))
    pixels = tiny_data.class_pixels.sum(0)
    expected = torch.tensor(action + compute_logit_adjustment(pixels / pixels.sum(), 0.5)).float()
    shift = logits[1] - logits[0]
    torch.testing.assert_close(shift, expected[:, None, None].expand_as(shift))


def test_class_weighting_scales_losses_and_limits_pasted_classes(tiny_data):
    baseline, doubled, single_class = (
        make_trainer(tiny_data, min_loss_weight=1).train_step(np.arange(11), weighting)
        for weighting in (
            ClassWeighting(),
            ClassWeighting(np.full(11, 2.0)),
            ClassWeighting(pasted_share=0.01),
        )
    )
    for name in ("source", "mix", "masked"):
        assert doubled.losses[name] == pytest.approx(2 * baseline.losses[name])
    assert single_class.mix.pasted_pixels.count_nonzero(1).tolist() == [1, 1]


@pytest.fixture
def guide(tiny_data, tmp_path):
    network = make_trainer(tiny_data, seed=5).student
    with torch.no_grad():
        network.classifier.weight *= 50
        network.classifier.bias.zero_()
    Model(network, "scenes", 64).save(tmp_path / "guide.safetensors")
    return tmp_path / "guide.safetensors"


@pytest.mark.parametrize("crop", [32, 40])
def test_guide_labels_crops_from_whole_images(tiny_data, guide, crop):
    network = Model.load(guide, "cpu").network
    trainer = make_trainer(tiny_data, guide=str(guide), crop=crop, batch_size=6)
    result = trainer.train_step(None)
    crops, pseudo = result.step.batch["target"], result.pseudo
    assert set(crops.windows[:, 3]) == {1, -1} and len(pseudo.labels.unique()) > 2
    for labels, (index, top, left, direction) in zip(pseudo.labels, crops.windows, strict=True):
        image = to_image_tensor(tiny_data.targets["night"][index].image[None], torch.device("cpu"))
        logits = network(image).logits + network(image.flip(3)).logits.flip(3)
        full_labels = resize_maps(logits, image.shape[2:])[0].argmax(0)
        expected = full_labels[top : top + crop, left : left + crop]
        unflipped = (labels if direction == 1 else labels.flip(1))[: len(expected)]
        assert (unflipped == expected).float().mean() > 0.97
    assert pseudo.weights.equal(crops.valid.float())


def test_guide_labels_are_cached_and_the_guide_is_not_saved(tiny_data, guide, monkeypatch):
    first = make_trainer(tiny_data, guide=str(guide))
    labels = first.train_step(None).pseudo.labels
    monkeypatch.setattr(Model, "load", None)
    assert make_trainer(tiny_data, guide=str(guide)).train_step(None).pseudo.labels.equal(labels)
    assert first.get_model().memory.keys() == make_trainer(tiny_data).get_model().memory.keys()


def test_guide_requires_a_self_training_method(guide):
    with pytest.raises(InputError, match="uses no pseudo-labels"):
        make_tiny_config(guide=str(guide), method="advent")


ROUNDS = {"method": {"name": "squall", "rounds": 3}, "steps": 9}


def test_snapshot_labels_match_a_guide_with_the_same_weights(tiny_data, guide):
    trainers = make_trainer(tiny_data, **ROUNDS), make_trainer(tiny_data, guide=str(guide), steps=9)
    for network in (trainers[0].student, trainers[0].method.teacher):
        network.load_state_dict(Model.load(guide, "cpu").network.state_dict())
    for _ in range(3):
        from_snapshot, guided = (trainer.train_step(None).pseudo for trainer in trainers)
        assert from_snapshot.labels.equal(guided.labels) and from_snapshot.weights.equal(
            guided.weights
        )
    from_snapshot, guided = (trainer.train_step(None).pseudo for trainer in trainers)
    assert not from_snapshot.labels.equal(guided.labels)
    snapshot, teacher = trainers[0].method.labeler.network, trainers[0].method.teacher
    assert snapshot.classifier.weight.equal(teacher.classifier.weight)


def test_resume_within_a_round_is_exact(tiny_data):
    uninterrupted, resumed = (
        make_trainer(tiny_data, **ROUNDS),
        make_trainer(tiny_data, **ROUNDS, seed=7),
    )
    for _ in range(4):
        uninterrupted.train_step(None)
    resumed.load_state_dict(copy.deepcopy(uninterrupted.state_dict()))
    for trainer in (uninterrupted, resumed) * 3:
        trainer.train_step(None)
    assert_identical(resumed.state_dict(), uninterrupted.state_dict())


def test_guide_at_another_width_labels_the_same_frames_of_a_concatenated_video(guide, tmp_path):
    segments = [
        write_video(tmp_path / f"{start}.ts", make_driving_frames(range(start, start + 6), 128), 2)
        for start in (0, 40)
    ]
    (tmp_path / "drive").mkdir()
    (tmp_path / "drive/all.ts").write_bytes(b"".join(path.read_bytes() for path in segments))
    labels = {}
    for width in (64, 128):
        targets = [{"name": "drive", "images": str(tmp_path / "drive"), "image_width": width}]
        data = open_data(make_tiny_config(targets=targets))[0]
        labeler = make_trainer(data, targets=targets, guide=str(guide)).method.labeler
        indices = range(len(data.targets["drive"]))
        labels[width] = np.stack([labeler._get_frame_labels(0, index) for index in indices])
    # At width 64, the guide's own, the labels come from the frames that the scan decoded.
    agreement = (labels[64][:, None] == labels[128][None, :, ::2, ::2]).mean((2, 3))
    assert agreement.argmax(1).tolist() == list(range(12))
