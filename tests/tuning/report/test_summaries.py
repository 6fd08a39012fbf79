import json

import pytest

from reports import (
    PageParser,
    add_run,
    read_csv,
)
from squall.envs import CurriculumEnv
from squall.tuning.report.dataframe import load_results
from squall.tuning.storage.run_directory import RunDirectory
from support import call_cli, write_tiny_dataset


def test_comparison_excludes_unfinished_runs(sweep, capsys):
    assert call_cli("report", sweep) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "Final scores in %, mean over seeds" in lines
    assert "Against agent=none, paired by seed, with 95% intervals" in lines
    assert any("agent=rare" in line and "+2.2 [+1.4, +2.9]  better" in line for line in lines)
    assert any(
        "agent=random" in line and "+0.2 [-2.4, +2.8]  not significant" in line for line in lines
    )
    assert any("hardest-0" in line and "failed: the mix loss is nan" in line for line in lines)
    summary = {row["settings"]: row["mean mIoU"] for row in read_csv(sweep / "report/summary.csv")}
    assert summary == {"agent=rare": "44.833", "agent=none": "42.667", "agent=random": "42.833"}
    runs = read_csv(sweep / "report/runs.csv")
    assert [(row["status"], row["mean mIoU"]) for row in runs[-4:]] == [
        *(("finished", "45.5"), ("failed", "")),
        *(("unfinished", ""), ("waiting", "")),
    ]


def test_masks_and_boxes_are_averaged_separately_in_every_output(tmp_path, capsys):
    raw_config, sweep = write_tiny_dataset(tmp_path / "data"), tmp_path / "sweep"
    val = raw_config["targets"][0]["val"]
    paths = sorted((tmp_path / "data/night-val/images").iterdir())
    coco = {
        "images": [{"id": i, "file_name": path.name} for i, path in enumerate(paths)],
        "categories": [{"id": 1, "name": "road"}],
        "annotations": [{"id": 1, "image_id": 0, "category_id": 1, "bbox": [0, 20, 64, 12]}],
    }
    (tmp_path / "boxes.json").write_text(json.dumps(coco))
    del val["labels"]
    val["boxes"] = str(tmp_path / "boxes.json")
    for agent in ("none", "rare"):
        add_run(sweep, raw_config, agent=agent)
    results = RunDirectory(sweep / "rare").read_results()
    _, (night_after_stage, _), (night, fog) = results["miou"]
    expected = {"mean_miou": fog, "forgetting": 0, "box_miou": night}
    expected["box_forgetting"] = night_after_stage - night
    assert night != fog and expected.items() <= results.items()
    assert expected.items() <= load_results(sweep).iloc[1].to_dict().items()

    assert call_cli("report", sweep) == 0
    report = sweep / "report"
    texts = PageParser(report / "index.html").text, (report / "tables.tex").read_text()
    assert all("box mIoU" in text for text in (*texts, capsys.readouterr().out))
    for file, columns in (
        ("summary.csv", ("mean mIoU", "box mIoU")),
        ("runs.csv", ("mean mIoU", "box mIoU")),
        ("stages.csv", ("mean", "box mean")),
    ):
        row = read_csv(report / file)[-1]
        assert [float(row[column]) for column in columns] == pytest.approx([fog, night], abs=1e-3)

    env = CurriculumEnv(raw_config, steps=2)
    env.reset(seed=0)
    info = [env.step(None) for _ in range(2)][-1][4]
    assert (info["box_miou"], info["mean_miou"]) == (info["miou"]["night"], info["miou"]["fog"])
