import numpy as np
import pytest

from squall.trainers.core.seeding import make_rng
from squall.trainers.data.classes import CLASS_SETS
from squall.trainers.data.dataset import open_data
from squall.trainers.data.synthetic.scenes import draw_scene
from squall.trainers.data.synthetic.street_objects import CLASS_IDS
from squall.trainers.data.synthetic.weather import render_weather
from support import make_tiny_config


def test_scenes_contain_every_class_including_rare_ones():
    labels = np.stack([draw_scene(make_rng(seed), 96).label for seed in range(40)])
    frequencies = np.bincount(labels.ravel()) / labels.size
    assert len(frequencies) == len(CLASS_SETS["scenes"])
    assert 0 < frequencies.min() < 0.01
    assert frequencies.max() > 0.2


def test_road_depth_follows_perspective_and_sky_has_max_depth():
    scene = draw_scene(make_rng(0), 128)
    rows, columns = np.nonzero(scene.label == CLASS_IDS["road"])
    assert np.corrcoef(rows, 1 / scene.depth[rows, columns])[0, 1] > 0.99
    assert (scene.depth[scene.label == CLASS_IDS["sky"]] == scene.depth.max()).all()


def test_fog_opacity_increases_with_depth():
    depth = np.tile(np.linspace(2, 100, 64, dtype=np.float32), (32, 1))
    foggy = render_weather("fog", np.zeros((32, 64, 3), np.uint8), make_rng(0), depth)
    assert foggy[:, :4].mean() < 60 < 170 < foggy[:, -4:].mean()


EXPECTED_STATISTICS = {
    "night": (44.85, 41.05, 8.55),
    "rain": (115.06, 103.19, 6.89),
    "fog": (187.14, 150.31, 4.52),
    "snow": (170.15, 181.27, 7.5),
}


@pytest.mark.parametrize("weather", EXPECTED_STATISTICS)
def test_rendered_weather_matches_reference_statistics(weather):
    """Pin the renderer's output, on which the published CamVid-4 results depend."""
    image = (np.indices((60, 80, 3)).sum(0) * 5 % 256).astype(np.uint8)
    rendered = render_weather(weather, image, make_rng(0)).astype(float)
    measured = rendered[:30].mean(), rendered[30:].mean(), np.abs(np.diff(rendered, axis=1)).mean()
    assert measured == pytest.approx(EXPECTED_STATISTICS[weather], abs=0.05)


def test_rendered_weather_is_independent_of_the_run_seed():
    first, second = (open_data(make_tiny_config(seed=seed))[0].targets["fog"][1] for seed in (0, 1))
    assert np.array_equal(first.image, second.image)
    assert first.label is None
