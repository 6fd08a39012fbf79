"""Small directory trees in the layouts of the public data sets, with synthetic file names."""

import numpy as np
from PIL import Image

from squall.trainers.core.seeding import make_rng
from squall.trainers.data.synthetic.scenes import draw_scene

RECORDINGS = {"night": "GOPR0351", "rain": "GP010400", "fog": "GOPR0476", "snow": "GP020607"}
# The Cityscapes labelId of each generated class.
LABEL_IDS = np.array([7, 8, 11, 21, 23, 17, 20, 26, 28, 24, 25], np.uint8)


def write_frame(root, image, label=None):
    scene = draw_scene(make_rng(image), 64)
    for name, pixels in ((image, scene.image), (label, LABEL_IDS[scene.label])):
        if name:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / name)


def write_cityscapes(root):
    for split, count in (("train", 3), ("val", 2)):
        for number in range(count):
            frame = f"{split}/{split}town/{split}town_00000{number}_000019"
            write_frame(
                root, f"leftImg8bit/{frame}_leftImg8bit.png", f"gtFine/{frame}_gtFine_labelIds.png"
            )
            write_frame(root, f"gtFine/{frame}_gtFine_color.png")


def write_acdc(root):
    for condition, recording in RECORDINGS.items():
        for split, numbers in (("train", (1, 2)), ("val", (3,)), ("test", (4,))):
            for number in numbers:
                frame = f"{recording}/{recording}_frame_90000{number}"
                label = f"gt/{condition}/{split}/{frame}_gt_labelIds.png"
                image = f"rgb_anon/{condition}/{split}/{frame}_rgb_anon.png"
                write_frame(root, image, label if split != "test" else None)
                write_frame(root, f"rgb_anon/{condition}/{split}_ref/{frame}_rgb_ref_anon.png")


def write_dark_zurich(root):
    """Write a tree whose second training frame has the name of ACDC's night `val` frame."""
    pairs = []
    for number in (2, 3):
        night = f"train/night/GOPR0351/GOPR0351_frame_90000{number}"
        day = f"train/day/GOPR0345/GOPR0345_frame_90000{number}"
        pairs.append(f"{night},{day}\n")
        for frame in (night, day):
            write_frame(root, f"rgb_anon/{frame}_rgb_anon.png")
    (root / "corresp/train/night").mkdir(parents=True)
    (root / "corresp/train/night/GOPR0351_correspondences.csv").write_text("".join(pairs))
    frame = "val/night/GOPR0356/GOPR0356_frame_900001"
    write_frame(root, f"rgb_anon/{frame}_rgb_anon.png", f"gt/{frame}_gt_labelIds.png")
    write_frame(root, "rgb_anon/val_ref/day/GOPR0356_ref/GOPR0356_frame_900001_ref_rgb_anon.png")


def write_public_datasets(parent):
    write_cityscapes(parent / "Cityscapes")
    write_acdc(parent / "ACDC")
    write_dark_zurich(parent / "dark_zurich")
    write_frame(
        parent / "NighttimeDrivingTest",
        "leftImg8bit/test/night/9_frame_0001_leftImg8bit.png",
        "gtCoarse_daytime_trainvaltest/test/night/9_frame_0001_gtCoarse_labelIds.png",
    )
    return parent
