import io
import re

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

from squall.tuning import load_results
from squall.tuning.run.train import execute_run
from squall.tuning.storage.run_directory import RunDirectory
from squall.tuning.tracking import tags
from squall.tuning.tracking.hparams import record_status, write_session
from support import ROOT, TINY, call_cli, make_tiny_config, read_model_bytes, write_config

# Without logit offsets, the barely trained network predicts one class and its mIoU is constant.
LEARNING_AGENT = {"name": "heuscm", "decisions_per_update": 2, "offsets": True}
INTERIM_SETTINGS = {"agent": LEARNING_AGENT, "eval_every": 2, "optimizer": {"learning_rate": 0.03}}
STEPS = [8, 10, 12, 14, 16, 18]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, cache):
    return execute_tiny_run(tmp_path_factory.mktemp("finished_run"), cache, **INTERIM_SETTINGS)


def execute_tiny_run(out, cache, action_step=None, action=None, swept_values=None, **changes):
    def on_progress(current_run, step):
        if step == action_step:
            action(current_run)

    out.mkdir(parents=True, exist_ok=True)
    execute_run(make_tiny_config(**changes), RunDirectory(out), cache, on_progress, swept_values)
    return out


def make_raiser(error):
    def action(_):
        raise error

    return action


def load_events(out):
    return EventAccumulator(str(out / "tensorboard")).Reload()


def load_series(out):
    accumulator = load_events(out)
    return {
        t: [(e.step, e.value) for e in accumulator.Scalars(t)]
        for t in accumulator.Tags()["scalars"]
    }


def load_hparams_rows(logdir):
    """Return the (status, hyperparameters, metrics) rows that TensorBoard's backend serves."""
    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(logdir)).Reload()
    provider = data_provider.MultiplexerDataProvider(runs, str(logdir))
    backend = backend_context.Context(TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(
        allowed_statuses=api_pb2.Status.values(), slice_size=99
    )
    groups = list_session_groups.Handler(RequestContext(), backend, "", request).run()
    return [
        (
            api_pb2.Status.Name(group.sessions[0].status).removeprefix("STATUS_"),
            {key: getattr(v, v.WhichOneof("kind")) for key, v in group.hparams.items()},
            {metric.name.tag: metric.value for metric in group.metric_values},
        )
        for group in groups.session_groups
    ]


@pytest.mark.parametrize(
    "changes",
    [
        {"retention": "squall"},
        {"retention": "paper"},
        pytest.param({"method": "muhdi", "retention": "none"}, marks=pytest.mark.slow),
    ],
    ids=["squall", "paper", "muhdi"],
)
def test_interim_evaluation_does_not_affect_the_weights(tmp_path, cache, changes):
    plain = execute_tiny_run(tmp_path / "plain", cache, **changes)
    evaluated = execute_tiny_run(tmp_path / "evaluated", cache, eval_every=3, **changes)
    assert read_model_bytes(evaluated) == read_model_bytes(plain)
    results = [RunDirectory(out).read_results() for out in (plain, evaluated)]
    assert results[0]["iou"] == results[1]["iou"]
    assert results[0]["curriculum"] == results[1]["curriculum"]
    # Evaluation happens at the first decision at or after the stage's third step.
    assert [[point["step"] for point in result["interim"]] for result in results] == [[], [10, 16]]


def test_interim_scores_are_logged_to_the_same_series(finished_run):
    logged, results = load_series(finished_run), RunDirectory(finished_run).read_results()
    for tag in ("miou/night", "iou/road", "iou_fog/road", tags.MEAN_MIOU):
        assert [step for step, _ in logged[tag]] == [6, *STEPS]
    night = dict(logged["miou/night"])
    assert night[12] == pytest.approx(results["miou"][1][0])
    assert night[14] != night[12]
    assert dict(logged[tags.FORGETTING])[14] == pytest.approx(night[12] - night[14], abs=1e-5)


def test_overview_tags_sort_first_and_name_the_targets(finished_run):
    logged = load_series(finished_run)
    *first, stage_tag, step = sorted(logged)[:5]
    assert [*first, step] == [tags.MEAN_MIOU, tags.FORGETTING, tags.REWARD, tags.STEP]
    assert "night from 6, fog from 12" in stage_tag
    assert [stage for _, stage in logged[stage_tag]] == [1, 1, 1, 2, 2, 2]


def test_every_tag_is_described_and_documented(finished_run):
    accumulator = load_events(finished_run)
    for tag in accumulator.Tags()["scalars"] + accumulator.Tags()["images"]:
        description = accumulator.SummaryMetadata(tag).summary_description
        assert any(text in description for text in tags.DESCRIPTIONS.values()), tag
        assert "night from 6, fog from 12" in description
    manual = (ROOT / "docs/reports.md").read_text("utf-8")
    documented = {re.sub("[A-Z]{4,}", "*", tag) for tag in re.findall(r"`([^`\n]+)`", manual)}
    assert documented | {f"{tag}*" for tag in documented} >= set(tags.DESCRIPTIONS)


def test_each_custom_chart_matches_at_most_one_tag(finished_run):
    accumulator = load_events(finished_run)
    layout = Layout.FromString(
        accumulator.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0]
    )
    matches = {
        category.title: [
            [tag for tag in accumulator.Tags()["scalars"] if re.match(chart.multiline.tag[0], tag)]
            for chart in category.chart
        ]
        for category in layout.category
    }
    assert all(len(lines) <= 1 for charts in matches.values() for lines in charts)
    assert matches["person (night from 6, fog from 12)"] == [
        ["reward/person"],
        ["forgetting/person"],
    ]


def test_label_image_legend_contains_every_class_color(finished_run):
    accumulator = load_events(finished_run)
    image, labels = (accumulator.Images(f"pictures/{name}")[0] for name in ("image", "prediction"))
    legend = np.asarray(Image.open(io.BytesIO(labels.encoded_image_string)))[image.height :]
    assert set(map(tuple, legend.reshape(-1, 3))) >= set(make_tiny_config().class_set.colours)


def test_all_four_images_show_the_stage_that_ended(finished_run):
    accumulator = load_events(finished_run)
    for name in ("image", "mix", "pseudo_label", "prediction"):
        assert [image.step for image in accumulator.Images(f"pictures/{name}")] == [10, 12, 16, 18]
    *night, fog, last_fog = (
        np.mean(Image.open(io.BytesIO(image.encoded_image_string)))
        for image in accumulator.Images("pictures/image")
    )
    assert 1.5 * max(night) < min(fog, last_fog)


def test_running_run_has_scalars_and_running_status(tmp_path, cache):
    observed = []

    def observe_run(current_run):
        observed.extend(
            [
                load_series(tmp_path),
                *load_hparams_rows(tmp_path),
                current_run.recorder.get_metrics(),
            ]
        )

    execute_tiny_run(tmp_path, cache, action_step=14, action=observe_run, **INTERIM_SETTINGS)
    logged, (status, settings, metrics), latest = observed
    assert [step for step, _ in logged["reward/person"]] == STEPS[:4]
    assert (status, settings["status"], metrics) == ("RUNNING", "running", {tags.RESULT_STEP: 14})
    assert latest["mean_miou"] == pytest.approx(dict(logged[tags.MEAN_MIOU])[14])

    ((status, settings, metrics),) = load_hparams_rows(tmp_path)
    assert (status, settings["status"]) == ("SUCCESS", "finished")
    row = load_results(tmp_path).iloc[0]
    expected = row[["mean_miou", "forgetting", "worst_class_iou", "label_free_score"]]
    assert [metrics[tag] for tag in sorted(metrics)] == pytest.approx([*expected, 18])
    assert [settings[key] for key in sorted(settings)[:2]] == pytest.approx([*expected[:2]])


@pytest.mark.parametrize(
    ("error", "stop_step", "expected"),
    [
        (RuntimeError("out of memory"), 14, ("FAILURE", "failed")),
        (KeyboardInterrupt(), 18, ("UNKNOWN", "interrupted")),
    ],
)
def test_unfinished_run_has_no_hparams_score_until_resumed(
    finished_run, tmp_path, cache, error, stop_step, expected
):
    with pytest.raises(type(error)):
        execute_tiny_run(
            tmp_path, cache, action_step=stop_step, action=make_raiser(error), **INTERIM_SETTINGS
        )
    ((status, settings, metrics),) = load_hparams_rows(tmp_path)
    assert ((status, settings["status"]), metrics) == (expected, {tags.RESULT_STEP: stop_step})
    # Resuming from an older checkpoint logs some steps a second time.
    if stop_step < 18:
        max((tmp_path / "checkpoints").glob("step-*")).unlink()
    execute_tiny_run(tmp_path, cache, **INTERIM_SETTINGS)
    assert [status for status, *_ in load_hparams_rows(tmp_path)] == ["SUCCESS"]
    resumed, uninterrupted = (
        {
            tag: [point for point in points if point[0] > 6]
            for tag, points in load_series(out).items()
        }
        for out in (tmp_path, finished_run)
    )
    assert {t: points for t, points in resumed.items() if points} == {
        t: points for t, points in uninterrupted.items() if points
    }


def test_record_status_marks_a_killed_run_as_interrupted_or_stopped(tmp_path, cache):
    with pytest.raises(SystemExit):
        execute_tiny_run(
            tmp_path,
            cache,
            action_step=10,
            action=make_raiser(SystemExit()),
            swept_values={"steps": "6"},
        )
    directory = RunDirectory(tmp_path)
    write_session(directory, {"steps": 6}, "running", 10)
    record_status(directory)
    assert load_hparams_rows(tmp_path)[0][1]["status"] == "interrupted"
    directory.output.write_file(directory.stop_file, "below the cutoff")
    record_status(directory)
    ((_, settings, metrics),) = load_hparams_rows(tmp_path)
    assert (settings["status"], settings["steps"], metrics) == (
        "stopped",
        6,
        {tags.RESULT_STEP: 10},
    )


def test_two_sweeps_under_one_logdir_keep_their_swept_keys(tmp_path, cache):
    execute_tiny_run(tmp_path / "a", cache, swept_values={"steps": "2"}, steps=2)
    execute_tiny_run(
        tmp_path / "b", cache, swept_values={"state_decay": "0.5"}, steps=2, state_decay=0.5
    )
    first, second = (settings for _, settings, _ in load_hparams_rows(tmp_path))
    assert (first["steps"], second["state_decay"]) == (2, 0.5)


@pytest.mark.slow
def test_runs_stopped_by_asha_have_stopped_status_and_no_score(tmp_path, trials):
    # The source model must be good enough for the two high rates to lower the score.
    trained = TINY | {"source_steps": 120, "source_optimizer": {"learning_rate": 0.005}}
    rates = {"optimizer.learning_rate": [1e-5, 3e-5, 0.03, 0.04]}
    search = {"asha": True, "objective": "oracle"}
    config = write_config(tmp_path / "my.yaml", trained | {"sweep": rates, "search": search})
    assert call_cli("sweep", config, "--out", tmp_path / "out") == 0
    directories = [RunDirectory(path.parent) for path in (tmp_path / "out").glob("*/tensorboard")]
    assert {directory.status for directory in directories} == {"finished", "stopped"}
    for directory in directories:
        ((_, settings, metrics),) = load_hparams_rows(directory.path)
        assert settings["status"] == directory.status
        assert (tags.RESULT_MIOU in metrics) == directory.is_finished
        assert metrics[tags.RESULT_STEP] == load_series(directory.path)["reward/person"][-1][0]


def test_loss_weights_that_follow_from_the_ranking_are_logged(tmp_path, cache):
    series = load_series(execute_tiny_run(tmp_path, cache, agent="random", min_loss_weight=0.5))
    for (step, rank), logged in zip(series["rank/road"], series["loss_weight/road"], strict=True):
        assert logged == (step, pytest.approx(1 - 0.05 * (rank - 1)))
