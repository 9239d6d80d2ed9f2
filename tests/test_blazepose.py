"""The detector on real photos, on drawn people, and on bad files and input."""

import json
import math
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage import data

from diffpose.data.mannequin import draw_clip, draw_mannequin
from diffpose.detectors.base import Crop
from diffpose.detectors.blazepose import BlazePose, files
from diffpose.detectors.blazepose.files import FINDER, LANDMARKS, read_networks
from diffpose.detectors.blazepose.network import cut
from diffpose.geometry import standing_pose, turn
from diffpose.skeleton import COCO, UNION, indices
from diffpose.support.errors import InputError

PELVIS = torch.tensor([0.0, 0, 4000])
AS_COCO = indices(COCO, UNION)


@pytest.fixture(scope="module")
def networks():
    return read_networks()


@pytest.fixture(scope="module")
def detector():
    return BlazePose(threads=1)


@pytest.fixture
def photos(shared):
    """Each photo, with the box and the keypoints of its labelled people."""
    labels = json.loads((shared / "photos/test_coco.json").read_text())["annotations"]
    return [
        (
            np.array(Image.open(path).convert("RGB")),
            [
                (np.cumsum(np.reshape(label["bbox"], (2, 2)), 0).ravel(), np.reshape(label["keypoints"], (17, 3)))
                for label in labels
                if label["image_id"] == int(path.stem) and label["num_keypoints"]
            ],
        )
        for path in sorted((shared / "photos").glob("*.jpg"))
    ]


def error(seen, box, labelled):
    """The median distance from the labels, as a share of the box's longer side."""
    distances = np.linalg.norm(seen.keypoints.numpy() - labelled[:, :2], axis=1)
    return np.median(distances[labelled[:, 2] > 0]) / (box[2:] - box[:2]).max()


def test_finds_nearly_everyone_in_real_photos_once(detector, photos):
    found = 0
    for image, people in photos:
        seen = detector.detect(image)
        assert len(seen) <= len(people)
        found += sum(min(error(each, *person) for each in seen) < 0.1 for person in people)
    assert found >= 11  # of 12


def test_boxes_keep_their_order_and_peaks_have_no_half_cell_shift(detector, photos):
    offsets = []
    for image, people in photos:
        for seen, (box, labelled) in zip(detector.detect(image, np.array([box for box, _ in people])), people):
            assert error(seen, box, labelled) < 0.1
            peaks = seen.heatmaps.flatten(1).argmax(1)
            pixels = seen.crop.to_pixels(torch.stack([peaks % 64, peaks // 64], -1).float()).numpy()
            offsets += list(((pixels - labelled[:, :2]) * 64 / seen.crop.size)[labelled[:, 2] == 2])
    assert abs(np.median(offsets, 0)).max() < 0.3


@pytest.mark.parametrize("quarters", range(4))
@pytest.mark.parametrize("boxed", [False, True])
def test_any_way_up(detector, quarters, boxed):
    pose = turn(standing_pose(), "z", torch.tensor(quarters * math.pi / 2))
    picture = draw_mannequin(pose, PELVIS, seed=3, clutter=False)
    (seen,) = detector.detect(picture.image, picture.box[None] if boxed else None)
    assert np.linalg.norm(seen.keypoints.numpy() - picture.keypoints[AS_COCO], axis=1).mean() < 0.04 * seen.crop.size
    assert (seen.crop.to_camera(seen.guess) - pose).norm(dim=-1).mean() < 200
    assert not seen.guess[0].any() and seen.heatmaps.shape == (17, 64, 64)


def test_a_large_photo_gives_the_small_ones_result(detector):
    (small,) = detector.detect(data.astronaut())
    (large,) = detector.detect(data.astronaut().repeat(6, 0).repeat(6, 1))
    assert (large.keypoints / 6 - small.keypoints)[:7].norm(dim=-1).mean() < 10


@pytest.mark.parametrize(
    "image", [data.chelsea(), data.rocket(), np.zeros((1, 1, 3), np.uint8), np.ones((2, 900, 3), np.uint8)]
)
def test_nobody(detector, image):
    assert detector.detect(image) == []


def test_follows_a_moving_person_until_they_go(detector):
    path = PELVIS + torch.linspace(-500, 500, 15)[:, None] * torch.tensor([1, 0, 0])
    first, *rest = draw_clip(standing_pose().expand(15, 17, 3), path, seed=3)
    (seen,) = detector.detect(first.image)
    for picture in rest:
        seen = detector.follow(picture.image, seen)
        assert np.linalg.norm(seen.keypoints.numpy() - picture.keypoints[AS_COCO], axis=1).mean() < 15
    assert detector.follow(np.full_like(first.image, 90), seen) is None


@pytest.mark.parametrize(
    "boxes", [[[5, 5, 5, 9]], [[0, 0, 9, np.nan]], [[[0, 0, 9, 9]]], [[0, 0, 9, 1e30]], [[0, 0, 9]]]
)
def test_bad_boxes(detector, boxes):
    with pytest.raises(InputError, match="x0 < x1"):
        detector.detect(data.astronaut(), np.array(boxes))


def test_odd_boxes_and_images(detector):
    assert detector.detect(data.astronaut(), np.empty((0, 4))) == []
    odd = np.array([[-900, -900, -800, -800], [9, 9, 9.1, 9.1], [-40000, -40000, 40000, 40000]])
    assert [bool(seen.keypoints.isfinite().all()) for seen in detector.detect(data.astronaut(), odd)] == [True] * 3
    with pytest.raises(InputError, match="uint8 of shape"):
        detector.detect(data.camera())


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(-100, 400), st.floats(-100, 400), st.floats(5, 600), st.floats(-4, 4))
def test_a_cut_shows_the_pixels_that_its_crop_names(x, y, size, angle):
    ramps = np.dstack([*np.mgrid[:200, :250][::-1], np.full((200, 250), 255)]).astype(np.uint8)
    crop, grid = Crop(x, y, size, angle), np.stack(np.mgrid[:64, :64][::-1], -1)
    pixels = crop.to_pixels(torch.from_numpy(grid).float()).numpy()
    offsets = torch.nn.functional.pad(torch.from_numpy(grid / 64 - 0.5) * size, (0, 1))
    assert np.allclose(crop.to_camera(offsets)[..., :2].numpy() + (x, y), pixels, atol=0.01)
    assert np.allclose(crop.from_image(pixels, 64), grid, atol=0.01)
    inside = ((pixels > size / 32) & (pixels < np.array([249, 199]) - size / 32)).all(-1)
    for extend in (False, True):
        assert np.allclose(np.asarray(cut(ramps, crop, 64, extend))[inside][:, :2], pixels[inside], atol=1.6)


@pytest.fixture
def pip(networks, tmp_path, monkeypatch):
    """An empty cache, and a stand-in for pip that delivers `pip.files`, or fails if there are none."""

    def run(command, **options):
        run.calls += 1
        with ZipFile(Path(command[-1]) / "mediapipe.whl", "w") as wheel:
            for name, content in run.files.items():
                wheel.writestr(f"mediapipe/modules/pose/{name}", content)
        return subprocess.CompletedProcess(command, int(not run.files), "", "ERROR: No matching distribution\n")

    run.files, run.calls = dict(networks), 0
    monkeypatch.setenv("DIFFPOSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(subprocess, "run", run)
    return run


def test_fetches_once_and_mends_the_cache(pip, networks, tmp_path):
    assert read_networks() == read_networks() == networks and pip.calls == 1
    (tmp_path / "cache" / LANDMARKS).write_bytes(b"half")
    assert read_networks() == networks and pip.calls == 2


def test_a_failed_or_wrong_download_leaves_nothing(pip, tmp_path):
    pip.files[LANDMARKS] = b"another network"
    with pytest.raises(InputError, match="SHA-256"):
        read_networks()
    pip.files = {}
    with pytest.raises(InputError, match="could not be downloaded: ERROR: No matching"):
        read_networks()
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("has_uv", [True, False])
def test_an_environment_without_pip(pip, networks, monkeypatch, has_uv):
    def run(command, **options):
        programs.append(str(command[0]))
        if command[0] == "uv":
            if not has_uv:
                raise FileNotFoundError("uv")
            for name, content in networks.items():
                Path(command[command.index("--target") + 1], name).write_bytes(content)
        elif command[:3] == (sys.executable, "-m", "pip"):
            return subprocess.CompletedProcess(command, 1, "", "No module named pip")
        elif "download" in command:
            return pip(command)
        return subprocess.CompletedProcess(command, 0, "", "")

    programs = []
    monkeypatch.delenv("UV", raising=False)
    monkeypatch.setattr(files, "find_spec", lambda name: None)
    monkeypatch.setattr(subprocess, "run", run)
    assert read_networks() == networks
    assert programs[0] == "uv" and pip.calls == (0 if has_uv else 1)


def test_a_named_folder_is_only_read(pip, networks, tmp_path):
    for name, content in networks.items():
        (tmp_path / name).write_bytes(content)
    assert BlazePose(tmp_path, threads=1).detect(data.astronaut())
    (tmp_path / FINDER).write_bytes(networks[FINDER][:999])
    with pytest.raises(InputError, match=f"{FINDER}: truncated"):
        BlazePose(tmp_path)
    assert pip.calls == 0 and (tmp_path / FINDER).stat().st_size == 999
