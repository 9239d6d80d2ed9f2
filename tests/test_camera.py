"""People away from the optical axis: their pose, their place and their size."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from commands import diffpose_here
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from video_fixtures import film

import diffpose
from diffpose.camera import TYPICAL_LENS, Camera, Intrinsics, find_position, guess_camera, turns_to_camera
from diffpose.data.mannequin import draw_clip
from diffpose.geometry import rotate, standing_pose, stature, to_bones, turn, with_face
from diffpose.prediction.export import save
from diffpose.prediction.person import Person
from diffpose.skeleton import COCO, LIMB_JOINTS, UNION, indices
from diffpose.support.errors import InputError

TRUTH = turn(standing_pose(), "y", torch.tensor(0.5))
SIZE = (1920, 1080)
INTRINSICS = Intrinsics(1500, 1500, 960, 540)
PELVIS = torch.tensor([2300.0, 200, 4500])
KEYPOINTS = INTRINSICS.pixels(with_face(TRUTH) + PELVIS)[indices(COCO, UNION)]
HEIGHT = float(stature(TRUTH)) / 1000


def error(person, truth=TRUTH):
    return (person.pose - truth)[LIMB_JOINTS].norm(dim=-1).mean()


@given(st.floats(-4000, 4000), st.floats(-2000, 2000), st.floats(1500, 30000), st.floats(0, 6))
def test_the_position_and_the_turn_are_exact(x, y, z, heading):
    pose, pelvis = turn(TRUTH, "y", torch.tensor(heading)), torch.tensor([x, y, z])
    pixels = INTRINSICS.pixels(pose + pelvis)
    torch.testing.assert_close(find_position(pose, pixels, torch.ones(17), INTRINSICS), pelvis, atol=1, rtol=1e-3)
    ((rotation,),) = turns_to_camera(pixels[None, :1], torch.ones(1, 1), Camera(INTRINSICS), 1, 0)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(3))
    torch.testing.assert_close(rotation[2], pelvis / pelvis.norm())


def test_a_size_alone_corrects_keypoints():
    bare = diffpose.lift(KEYPOINTS)
    guessed = diffpose.lift(KEYPOINTS, image_size=SIZE)
    known = diffpose.lift(KEYPOINTS, intrinsics=INTRINSICS, height=HEIGHT)
    assert max(error(guessed), error(known)) < 0.8 * error(bare)
    assert bare.position.isnan().all()
    assert (known.position - PELVIS).norm() < 0.08 * PELVIS.norm()
    assert guessed.spread.mean() > diffpose.lift(KEYPOINTS, intrinsics=guessed.intrinsics).spread.mean()
    for person in (bare, guessed, known):
        assert (person.projected - person.keypoints[:17])[LIMB_JOINTS].norm(dim=-1).mean() < 15


@pytest.mark.parametrize("size", [(1, 1), (16, 9)])
def test_a_size_that_holds_nobody_is_no_camera(size):
    assert torch.equal(diffpose.lift(KEYPOINTS, image_size=size).hypotheses, diffpose.lift(KEYPOINTS).hypotheses)


def test_keypoint_files_get_the_same(home):
    pictures = [{"id": 1, "file_name": "a.jpg", "width": SIZE[0], "height": SIZE[1]}]
    entry = {"image_id": 1, "keypoints": np.column_stack([KEYPOINTS, np.full(17, 2)]).ravel().tolist()}
    (home / "coco.json").write_text(json.dumps({"images": pictures, "annotations": [entry]}))
    (person,) = diffpose.predict(home / "coco.json")
    torch.testing.assert_close(person.pose, diffpose.lift(KEYPOINTS, image_size=SIZE).pose, atol=1, rtol=0)

    options = ["--intrinsics", "1500,1500,960,540", "--height", 1.2, "--formats", "npz"]
    assert diffpose_here("predict", home / "coco.json", "--out", home / "out", *options)[0] == 0
    expected = diffpose.lift(KEYPOINTS, intrinsics=INTRINSICS, height=1.2)
    np.testing.assert_allclose(np.load(home / "out/coco.json.npz")["position"][0], expected.position, atol=2)
    assert stature(expected.pose) == pytest.approx(1200, rel=0.01)


@pytest.fixture(scope="module")
def photo():
    (picture,) = draw_clip(TRUTH[None], torch.tensor([0, 0, 4000.0]), 3, "casual", (400, 300))
    return picture.image


def test_a_picture_off_the_axis_gives_a_turned_pose(photo, home):
    (ahead,) = diffpose.predict(photo, intrinsics=(2000, 2000, 200, 150))
    aside = (2000, 2000, 200 - 2000 * np.tan(0.4), 150)
    (person,) = diffpose.predict(photo, intrinsics=aside, height=1.5)
    expected = rotate(ahead.pose, torch.tensor([0, 0.4, 0])) * 1500 / stature(ahead.pose)
    assert error(person, expected) < 0.6 * error(person, rotate(expected, torch.tensor([0, -0.4, 0])))
    assert person.position[0] / person.position[2] == pytest.approx(np.tan(0.4), abs=0.02)
    assert (person.projected - person.keypoints[:17])[LIMB_JOINTS].norm(dim=-1).mean() < 8

    in_video = diffpose.predict(film(home / "still.mp4", [photo] * 2), intrinsics=aside, height=1.5)[0]
    assert (in_video.position - person.position).norm() < 0.1 * person.position.norm()


def with_exif(path, image, orientation=1, **tags):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif.get_ifd(ExifTags.IFD.Exif).update({ExifTags.Base[name]: value for name, value in tags.items()})
    Image.fromarray(image).save(path, exif=exif)
    return path


PHONE = {"FocalLengthIn35mmFilm": 26, "ExifImageWidth": 4032, "ExifImageHeight": 3024}
REFLEX = {"FocalLength": 50.0, "FocalPlaneXResolution": 4000.0, "ExifImageWidth": 5120, "ExifImageHeight": 3840}


@pytest.mark.parametrize(
    ("shape", "tags", "lens"),
    [
        ((300, 400), PHONE, 26 / 43.27),  # resized
        ((300, 400), PHONE | {"orientation": 6}, 26 / 43.27),
        ((225, 400), PHONE, None),  # cropped
        ((100, 400), {"FocalLengthIn35mmFilm": 26}, None),  # a panorama
        ((300, 400), {"FocalLengthIn35mmFilm": 0}, None),  # which means unknown
        ((300, 400), {"FocalLengthIn35mmFilm": "wide"}, None),
        ((300, 400), REFLEX, 50 / 40.64),
        ((300, 400), REFLEX | {"ExifImageWidth": 400, "ExifImageHeight": 300}, None),  # resized by an editor
        ((300, 400), {"FocalLength": 4.2}, None),
    ],
)
def test_exif_is_used_only_where_it_fits(photo, home, shape, tags, lens):
    path = with_exif(home / "photo.jpg", photo[: shape[0], : shape[1]], **tags)
    width, height = shape if "orientation" in tags else shape[::-1]
    focal_length = (lens or TYPICAL_LENS) * np.hypot(*shape)
    for source in (path, Image.open(path)):
        (person,) = diffpose.predict(source, boxes=[[20, 20, 200, 90]], n=2)
        assert person.intrinsics == pytest.approx((focal_length, focal_length, width / 2, height / 2), rel=1e-3)


def test_less_knowledge_is_more_doubt():
    from_exif, typical, cropped = guess_camera(400, 300, 0.6), guess_camera(400, 300), guess_camera(300, 300, 0.6)
    assert from_exif.focal_doubt < typical.focal_doubt < cropped.focal_doubt


@pytest.mark.parametrize(
    ("options", "message"),
    [({"height": 178}, "metres"), ({"height": float("nan")}, "metres"), ({"intrinsics": (26, 26, 200, 150)}, "pixels")],
)
def test_other_units_are_refused(photo, options, message):
    with pytest.raises(InputError, match=message):
        diffpose.predict(photo, **options)


def test_saved_files_hold_position_and_confidence(home):
    person = Person(
        TRUTH[None],
        INTRINSICS.pixels(with_face(TRUTH) + PELVIS),
        torch.ones(21),
        confidence=0.75,
        intrinsics=INTRINSICS,
    )
    for suffix in ("json", "csv", "npz"):
        save([person, diffpose.lift(KEYPOINTS, n=1)], home / f"people.{suffix}")
    placed, bare = json.loads((home / "people.json").read_text())["people"]
    table, arrays = pd.read_csv(home / "people.csv"), np.load(home / "people.npz")
    for position in (placed["position"], table.filter(like="position_").iloc[0], arrays["position"][0]):
        np.testing.assert_allclose(position, PELVIS, atol=1)
    assert placed["confidence"] == table["confidence"][0] == arrays["confidence"][0] == 0.75
    assert bare["position"] == [None] * 3


@given(st.integers(0, 1000), st.integers(1, 300), st.floats(0, 3))
def test_pose_is_a_body_however_unsure_the_heading(seed, n, doubt):
    headings = doubt * torch.randn(n, generator=torch.Generator().manual_seed(seed))
    person = Person(turn(TRUTH, "y", headings), torch.zeros(21, 2), torch.ones(21))
    poses, probabilities = person.modes(4)
    assert probabilities.sum() == pytest.approx(1) and (probabilities.diff() <= 0).all()
    assert any(torch.equal(pose, person.pose) for pose in poses)
    for pose in poses:
        torch.testing.assert_close(to_bones(pose).norm(dim=-1), to_bones(TRUTH).norm(dim=-1), atol=0.1, rtol=0)
        assert (pose[11] - pose[14]).norm() > 0.8 * (TRUTH[11] - TRUTH[14]).norm()
