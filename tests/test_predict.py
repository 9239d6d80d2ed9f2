"""Plumbing from files to results. The model is untrained, so nothing here depends on its accuracy."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from inspect import signature
from pathlib import Path
from threading import Barrier

import numpy as np
import pandas as pd
import pytest
import torch
import typer
from PIL import Image, ImageOps
from skimage.data import astronaut, coffee
from typer.testing import CliRunner
from video_fixtures import blank_packet, film

import diffpose
from diffpose.cli.predict import predict as command
from diffpose.config import configure
from diffpose.data.mannequin import draw_clip, draw_mannequin
from diffpose.detectors.base import Crop, Detection, Detector
from diffpose.detectors.catalogue import DETECTORS, FINDERS, WithFinder, default_detector
from diffpose.geometry import standing_pose, turn
from diffpose.io.images import read_image
from diffpose.io.keypoints.options import KeypointOptions
from diffpose.io.videos import read_video
from diffpose.model.model import DiffPose
from diffpose.prediction import predictor
from diffpose.prediction.export import save
from diffpose.prediction.keyframes import MAX_LAG
from diffpose.prediction.request import LAG_SECONDS
from diffpose.prediction.tracking import Tracker
from diffpose.prediction.videos import video_writer
from diffpose.skeleton import MPII
from diffpose.support.errors import InputError

PHOTO = astronaut()[::2, :400:2].copy()
PLACE = torch.tensor([0, 0, 4000.0])
APP = typer.Typer()
APP.command()(command)


@pytest.fixture(scope="module", autouse=True)
def untrained():
    model = DiffPose(configure("shipped")).eval()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(predictor, "shipped_model", lambda: model)
        yield


@pytest.fixture(scope="module")
def clip():
    poses = turn(standing_pose(), "y", torch.linspace(0, 0.5, 16))
    return [picture.image for picture in draw_clip(poses, PLACE, size=(200, 256))]


def listing(folder):
    """The names in an output folder, without its hidden record."""
    return sorted(path.name for path in folder.iterdir() if path.name != ".diffpose")


def run(*arguments):
    return CliRunner().invoke(APP, [*map(str, arguments), "-n", "8"], catch_exceptions=False)


@pytest.mark.parametrize("orientation", [2, 3, 5, 6, 8])
def test_a_rotated_photo_gives_the_upright_result(tmp_path, orientation):
    stored = Image.fromarray(PHOTO)
    stored.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
    exif = Image.Exif()
    exif[0x0112] = orientation
    ImageOps.exif_transpose(stored).save(tmp_path / "phone.png", exif=exif)
    (turned,), (upright,) = diffpose.predict(tmp_path / "phone.png", n=4), diffpose.predict(PHOTO, n=4)
    assert torch.equal(turned.hypotheses, upright.hypotheses)
    assert torch.equal(turned.keypoints.nan_to_num(), upright.keypoints.nan_to_num())


@pytest.mark.parametrize(
    "source", [np.full((9, 9), np.nan), np.zeros((2, 9, 9, 3)), np.zeros((0, 9, 3)), None, "no.jpg"]
)
def test_bad_sources(source):
    with pytest.raises(InputError):
        diffpose.predict(source)


def test_nobody(capsys):
    assert diffpose.predict(coffee()) == [] and "No person found" in capsys.readouterr().err


def test_boxes_choose_people_in_their_order():
    pair = np.hstack([PHOTO, PHOTO])
    right, left = diffpose.predict(pair, boxes=[[210, 8, 382, 255], [10, 8, 182, 255]], n=4)
    assert abs(right.keypoints[9, 0] - left.keypoints[9, 0] - 200) < 8
    assert len(diffpose.predict(pair, boxes=[10, 8, 182, 255], n=4)) == 1


@pytest.mark.parametrize("box", [[1000, 1000, 1500, 1300], [0.4, 0.1, 0.8, 0.9]])
def test_a_box_that_misses_the_picture_is_refused(box):
    with pytest.raises(InputError, match="pixels of the 200 × 256 picture"):
        diffpose.predict(PHOTO, boxes=box)
    with pytest.raises(InputError, match="pixels of the 200 × 256 picture"):
        next(diffpose.stream([(0, PHOTO)], boxes=box))


def test_openpose_frames_keep_their_numbers(home):
    points = np.column_stack([np.random.default_rng(0).uniform(10, 400, (25, 2)), np.ones(25)]).ravel().tolist()
    for frame in (3, 12):
        (home / f"walk_{frame:012}_keypoints.json").write_text(json.dumps({"people": [{"pose_keypoints_2d": points}]}))
    assert [person.frame for person in diffpose.predict(home, n=4)] == [3, 12]


class NeedsBoxes(Detector):
    name, joints = "hrnet-original", MPII

    def detect(self, image, boxes=None):
        points = [torch.tensor(box).float().view(2, 2).repeat(8, 1) for box in boxes]
        return [Detection(torch.rand(16, 64, 64), Crop(0, 0, 99), each, torch.ones(16)) for each in points]


def test_another_detector_needs_its_own_model():
    detector = WithFinder(NeedsBoxes())
    with pytest.raises(InputError, match="cannot read the heatmaps of hrnet-original"):
        diffpose.predict(PHOTO, detector=detector)
    model = DiffPose(configure("fast"), "hrnet-original").eval()
    assert len(diffpose.predict(PHOTO, n=4, detector=detector, model=model)) == 1
    assert diffpose.predict(coffee(), n=4, detector=detector, model=model) == []


def test_identity_survives_a_loss_and_a_newcomer_gets_another(clip):
    other = draw_mannequin(standing_pose(), PLACE, seed=1, side=256, clutter=False).image
    tracker, seen = Tracker(default_detector()), []
    for step, image in enumerate(clip):
        image = np.hstack([image * (step not in (3, 4)), other * (step >= 8)])
        seen.append({who: each.crop.x > 200 for who, each in tracker.step(image, step / 5).items()})
    assert seen[0] == seen[7] == {0: False} and seen[4] == {} and seen[-1] == {0: False, 1: True}


def test_the_default_outputs_agree_and_are_not_overwritten(home, monkeypatch):
    monkeypatch.chdir(home)
    Image.fromarray(PHOTO).save(photo := Path("=me & <you>.PNG"))
    result, folder = run(photo), home / "outputs/predictions"
    paths = {path.suffix: path for path in folder.glob("[!.]*")}
    assert result.exit_code == 0 and set(paths) == {".json", ".csv", ".npz", ".png", ".html"}
    assert str(paths[".png"]) in result.output
    (person,), arrays, table = diffpose.predict(photo, n=8), np.load(paths[".npz"]), pd.read_csv(paths[".csv"])
    assert np.array_equal(arrays["hypotheses"][0], person.hypotheses) and "millimetres" in str(arrays["units"])
    assert np.allclose(json.loads(paths[".json"].read_text())["people"][0]["pose"], person.pose, atol=1e-3)
    assert table["source"][0] == "'" + photo.name
    assert table["left_wrist_z_away_mm"][0] == pytest.approx(person.pose[13, 2].item(), abs=1e-3)

    paths[".csv"].write_text("my notes")
    again = run(photo)
    assert again.exit_code == 1 and "--overwrite" in again.output and paths[".csv"].read_text() == "my notes"
    assert run(photo, "--overwrite", "--formats", "csv").exit_code == 0 and paths[".csv"].read_text() != "my notes"


def test_one_broken_file_does_not_stop_a_folder(tmp_path):
    names = ["me.jpg", "me.png", "é" * 125 + ".jpg", *[os.fsdecode(b"caf\xe9.jpg")] * (sys.platform == "linux")]
    for name in names:
        Image.fromarray(PHOTO).save(tmp_path / name)
    Image.fromarray(coffee()).save(tmp_path / "nobody.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "me.jpg").read_bytes()[:3000])
    (tmp_path / "empty.mp4").touch()
    result = run(tmp_path, "--out", tmp_path / "out")
    assert result.exit_code == 1 and "cut.jpg: cannot be read" in result.output and "empty.mp4" in result.output
    counts = sorted(len(np.load(path)["pose"]) for path in (tmp_path / "out").glob("*.npz"))
    assert counts == [0] + [1] * len(names) and len(listing(tmp_path / "out")) == 4 * len(counts)
    assert len({person.source for person in diffpose.predict(tmp_path, n=2)}) == len(names)


def test_an_input_is_never_overwritten(tmp_path):
    for name in ("me.jpg", "me.jpg.png"):
        Image.fromarray(PHOTO).save(tmp_path / name)
    assert run(tmp_path, "--out", tmp_path, "--overwrite").exit_code == 1
    assert np.array_equal(read_image(tmp_path / "me.jpg.png"), PHOTO)


@pytest.fixture
def twins(home, monkeypatch):
    """`a/IMG.jpg` and `b/IMG.jpg`, which differ."""
    monkeypatch.chdir(home)
    for folder, image in {"a": PHOTO, "b": PHOTO[:, ::-1]}.items():
        Path(folder).mkdir()
        Image.fromarray(image).save(f"{folder}/IMG.jpg")
    return home


def test_inputs_of_one_name_keep_their_own_results(twins, monkeypatch):
    out = twins / "out"
    run("a", "--out", out, "--formats", "csv")
    first = (out / "IMG.jpg.csv").read_bytes()
    assert run("b", "--out", out, "--formats", "csv", "--overwrite").exit_code == 0
    assert [pd.read_csv(out / name)["source"][0] for name in listing(out)] == ["b/IMG.jpg", "a/IMG.jpg"]
    monkeypatch.chdir("b")
    assert run("IMG.jpg", "--out", out, "--formats", "json", "--overwrite").exit_code == 0
    assert listing(out) == ["IMG.jpg-2.json", "IMG.jpg.csv"] and (out / "IMG.jpg.csv").read_bytes() == first


@pytest.mark.parametrize("recorded", [True, False])
def test_overwriting_leaves_no_stale_sibling(twins, recorded):
    run("a", "--out", "out", "--formats", "json,npz,overlay")
    if not recorded:  # as in release 0.1.0
        shutil.rmtree("out/.diffpose")
    Path("out/IMG.jpg.txt").write_text("my notes")
    assert run("a", "--out", "out", "--formats", "csv", "--overwrite").exit_code == 0
    assert listing(twins / "out") == ["IMG.jpg.csv", "IMG.jpg.txt"]

    Path("a/IMG.jpg").write_text("broken since")
    assert run("a", "--out", "out", "--formats", "json", "--overwrite").exit_code == 1
    assert listing(twins / "out") == ["IMG.jpg.csv", "IMG.jpg.txt"]


def test_our_own_outputs_are_never_inputs(twins):
    assert run("a", "--out", "a", "--formats", "overlay").exit_code == 0
    assert [person.source for person in diffpose.predict("a", n=2)] == ["a/IMG.jpg"]
    assert run("a", "--out", "a", "--formats", "json,csv,npz,overlay", "--overwrite").exit_code == 0
    before = listing(twins / "a")
    again = run(*Path("a").glob("IMG*"), "--out", "a", "--formats", "json,csv,npz,overlay", "--overwrite")
    assert again.exit_code == 0 and "own results" in again.output and listing(twins / "a") == before

    for result in Path("a").glob("IMG.jpg.*"):
        shutil.copy(result, "b")
    assert [person.source for person in diffpose.predict("b", n=2)] == ["b/IMG.jpg"]
    with pytest.raises(InputError, match="own results"):
        diffpose.predict("b/IMG.jpg.png")


def test_a_table_saved_beside_a_photo_does_not_hide_it(home):
    Image.fromarray(PHOTO).save(home / "me.v2.png")
    save(diffpose.predict(home, n=2), home / "me.v2.csv")
    assert len(diffpose.predict(home, n=2)) == 1


def test_a_folder_is_sorted_naturally_and_what_is_left_out_is_named(home, capsys):
    for name in ("10.jpg", "2.jpg"):
        Image.fromarray(PHOTO).save(home / name)
    (home / "later").mkdir()
    for name in ("labels.json", "notes.txt"):
        (home / name).write_text("Some words.\n" * 100)
    assert [Path(person.source).name for person in diffpose.predict(home, n=2)] == ["2.jpg", "10.jpg"]
    messages = capsys.readouterr().err
    assert all(name in messages for name in ("later", "labels.json", "notes.txt"))


def test_a_later_run_clears_a_killed_ones_partial_files(twins):
    code = "from diffpose.support.files import *; from pathlib import Path\nwith atomic(Path('out/x.csv')): input('?')"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.read(1) == b"?"
        run("a", "--out", "out", "--formats", "csv")
        assert list(twins.glob("out/.partial-*.csv"))  # its writer lives
        writer.kill()
    run("b", "--out", "out", "--formats", "csv")
    assert listing(twins / "out") == ["IMG.jpg-2.csv", "IMG.jpg.csv"]


def test_of_two_threads_that_save_to_one_path_one_is_refused(home):
    people = diffpose.predict(PHOTO, n=2)
    both_writing = Barrier(2, timeout=60)

    def held():
        both_writing.wait()
        yield from people

    with ThreadPoolExecutor(2) as pool:
        errors = [job.exception() for job in [pool.submit(save, held(), home / "people.npz") for _ in range(2)]]
    assert {type(error) for error in errors} == {type(None), InputError}
    assert listing(home) == ["people.npz"] and len(np.load(home / "people.npz")["pose"]) == 1


def test_frames_after_a_bad_packet_keep_their_numbers(tmp_path, clip):
    path = film(tmp_path / "bad.mp4", clip[:8], encoder={"x264-params": "keyint=4:bframes=0"})
    blank_packet(path, 3)
    result = run(path, "--out", tmp_path, "--formats", "csv")
    assert result.exit_code == 0 and "1 of its 8 frames are lost" in result.output
    assert pd.read_csv(tmp_path / "bad.mp4.csv")["frame"].tolist() == [0, 1, 2, 4, 5, 6, 7]


def test_video_keeps_its_uneven_times(tmp_path, clip):
    times = np.cumsum([0, *[0.03, 0.06, 0.1] * 5])
    with video_writer(tmp_path / "walk.mp4") as add:
        for time, image in zip(times, clip):
            add(time, image)
    assert run(tmp_path / "walk.mp4", "--out", tmp_path).exit_code == 0
    table = pd.read_csv(tmp_path / "walk.mp4.csv")
    assert np.allclose(table["time_s"], times, atol=1e-3) and set(table["identity"]) == {0}
    assert np.allclose([frame.time for frame in read_video(tmp_path / "walk.mp4.mp4")], times, atol=1e-3)


def test_a_truncated_video_keeps_its_start(tmp_path, clip):
    path = film(tmp_path / "cut.mp4", clip, codec="mpeg4", movflags="faststart")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])  # the first frame is half of the file
    result = run(path, "--out", tmp_path, "--formats", "npz")
    frames = np.load(tmp_path / "cut.mp4.npz")["frame"].tolist()
    assert result.exit_code == 1 and "cut.mp4" in result.output and 0 < len(frames) < len(clip)
    assert [person.frame for person in diffpose.predict(path, n=2)] == frames


def test_a_folder_of_keypoint_files(tmp_path):
    points = np.random.default_rng(0).uniform(0.1, 0.9, 75).tolist()
    (tmp_path / "0.json").write_text(json.dumps({"people": [{"pose_keypoints_2d": points}] * 2}))
    (tmp_path / "1.json").write_text(json.dumps({"people": []}))
    result = run(tmp_path, "--out", tmp_path / "out", "--image-size", "640x480", "--formats", "csv,overlay")
    assert result.exit_code == 0 and "1.json: no person found" in result.output
    table = pd.read_csv(tmp_path / "out/0.json.csv")
    assert table["identity"].tolist() == [0, 1] and table["nose_x_px"][0] == pytest.approx(640 * points[0], abs=0.01)


def test_the_command_reads_a_file_per_frame_as_predict_does(home):
    folder = home / "cartwheel"
    folder.mkdir()
    for frame, angle in {2: 0.0, 3: None, 9: 0.3, 10: 3.1, 11: 0.1}.items():
        people = []
        if angle is not None:
            points = turn(standing_pose(), "z", torch.tensor(angle))[:, :2] / 5 + 300
            people = [{"pose_keypoints_2d": np.column_stack([points, np.ones(17)]).ravel().tolist()}]
        (folder / f"cam_{frame}.json").write_text(json.dumps({"people": people}))
    expected = diffpose.predict(folder, n=8, layout="h36m17")
    assert [person.frame for person in expected] == [2, 9, 10, 11]

    result = run(folder, "--out", home, "--layout", "h36m17", "--formats", "npz")
    assert result.exit_code == 0 and "cam_3.json: no person found" in result.output
    for person in expected:
        arrays = np.load(home / f"cam_{person.frame}.json.npz")
        assert (arrays["source"][0], arrays["frame"][0]) == (person.source, person.frame)
        assert np.array_equal(arrays["hypotheses"][0], person.hypotheses)

    refused = run(folder, "--out", home / "wrong", "--layout", "body25")
    assert refused.exit_code == 1 and listing(home / "wrong") == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--detector", "vitpos"], "Unknown detector 'vitpos'"),
        (["--finder", "yolo"], "Unknown finder 'yolo'"),
        (["--detector", "blazepose", "--hrnet", "weights.pth"], "Give one of them"),
        (["--height", 180], "metres"),
    ],
)
def test_a_wrong_option_stops_before_any_result(home, options, message):
    Image.fromarray(PHOTO).save(home / "photo.png")
    with pytest.raises(InputError, match=message):
        run(home / "photo.png", "--out", home / "out", *options)
    assert not (home / "out").exists()


def test_the_help_names_the_whole_catalogue():
    options = {option.name: option.help for option in typer.main.get_command(APP).params}
    assert all(name in options["detector"] for name in DETECTORS) and all(name in options["finder"] for name in FINDERS)


def test_a_detector_passes_on_its_confidence_and_its_source():
    class Doubtful(Detector):
        name = "doubtful"
        source = "simulated"
        joints = MPII

        def detect(self, image, boxes=None):
            keypoints = torch.arange(32.0).view(16, 2)
            return [Detection(torch.rand(16, 64, 64), Crop(99, 99, 99), keypoints, torch.ones(16), confidence=0.25)]

    (person,) = diffpose.predict(PHOTO, n=2, detector=Doubtful())
    assert person.confidence == 0.25


def test_every_keypoint_option_is_a_flag():
    assert {field.name for field in fields(KeypointOptions)} <= set(signature(command).parameters)


def test_the_command_imports_nothing_heavy():
    code = "import sys, diffpose.cli.predict; print({'torch', 'numpy', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_video_reads_only_a_little_ahead_and_leaves_torch_as_it_was():
    read = []
    images = (read.append(step) or (step / 30, PHOTO) for step in range(10**9))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    frames = diffpose.stream(images, boxes=[10, 8, 182, 255], n=4)
    first, during = next(frames), torch.get_num_threads()
    torch.set_num_threads(before)
    assert (
        [person.identity for person in first.people] == [0]
        and len(read) <= 30 * 1.5 * LAG_SECONDS + MAX_LAG + 3
        and during == 2
    )
