"""`diffpose.lift` with the shipped model."""

import numpy as np
import pytest
import torch
from commands import ROOT
from hypothesis import given
from hypothesis import strategies as st

import diffpose
from diffpose.data.catalogue import Data
from diffpose.data.mannequin import draw_clip
from diffpose.evaluation import Scoring, score_model
from diffpose.geometry import project, standing_pose, turn, with_face
from diffpose.skeleton import LAYOUTS, UNION, indices
from diffpose.support.errors import InputError
from diffpose.training.runs import SHIPPED

TRUTH = turn(standing_pose(), "y", torch.tensor(0.5))
SHOULDERS = slice(5, 7)  # of COCO's joints
ARMS = slice(7, 11)


def keypoints(layout="coco17"):
    pixels = 900 * project(with_face(TRUTH), torch.tensor([0, 0, 4000.0])) + 400
    return pixels[indices(LAYOUTS[layout], UNION)].numpy()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_finds_the_pose(layout):
    person = diffpose.lift(keypoints(layout), layout=layout)
    assert (person.pose - TRUTH).norm(dim=-1).mean() < 80
    assert person.hypotheses.shape == (200, 17, 3) and person.spread.shape == (17,) and person.angles.shape == (14, 3)
    assert torch.equal(diffpose.lift(keypoints(layout)).hypotheses, person.hypotheses)
    assert person.modes(5).probabilities.sum().item() == pytest.approx(1)


@given(st.floats(1e-3, 1e3), st.floats(-1e4, 1e4))
def test_scale_and_position_do_not_matter(scale, shift):
    moved = diffpose.lift(scale * keypoints().astype(float) + shift, n=5, image_size=(1, 1))
    torch.testing.assert_close(moved.hypotheses, diffpose.lift(keypoints(), n=5).hypotheses, atol=0.1, rtol=0)


def test_zero_and_nan_both_mean_unknown():
    scores, holed, wild = np.ones(17), keypoints(), keypoints()
    scores[13:], holed[13:], wild[13:] = 0, np.nan, 1e9
    people = [diffpose.lift(wild, scores), diffpose.lift(holed), diffpose.lift(wild, np.where(scores, 1, np.nan))]
    assert all(torch.equal(person.hypotheses, people[0].hypotheses) for person in people)


def same_hypotheses(first, second):
    return torch.allclose(first.hypotheses, second.hypotheses, atol=0.1, rtol=0)


LEGS = np.arange(17) >= 13


@pytest.mark.parametrize(
    ("position", "score"),
    [
        ((-1, -1), 0.9),
        ((-999, -999), 0.9),
        ((0, 0), 0.9),
        ((410.5, 380.5), 0.008),
        ((410.5, 480), 0.3),
        ((0, 410.5), 0.3),
    ],
)
@pytest.mark.parametrize("image_size", [None, (640, 480)])
def test_absent_joints_as_people_mark_them(position, score, image_size):
    marked = np.where(LEGS[:, None], position, keypoints())
    person = diffpose.lift(marked, np.where(LEGS, score, 0.9), n=5, image_size=image_size)
    assert same_hypotheses(person, diffpose.lift(keypoints(), np.where(LEGS, 0, 0.9), n=5, image_size=image_size))


def test_masked_values_are_unknown():
    expected = diffpose.lift(keypoints(), ~LEGS, n=5)
    masked = np.ma.masked_array(keypoints(), np.column_stack([LEGS, LEGS]))
    assert same_hypotheses(diffpose.lift(masked, n=5), expected)
    assert same_hypotheses(diffpose.lift([masked], n=5)[0], expected)
    assert same_hypotheses(diffpose.lift(keypoints(), np.ma.masked_array(np.ones(17), LEGS), n=5), expected)


def test_an_unsure_joint_inside_the_picture_is_kept():
    assert (diffpose.lift(keypoints(), np.where(LEGS, 0.3, 0.9), n=1).scores > 0).sum() == 17


SCORES = np.linspace(0.3, 1, 17)


@pytest.mark.parametrize("scores", [100 * SCORES, 255 * SCORES, 8 * SCORES, 1.3 * SCORES, 10 * SCORES - 4.5])
def test_scores_on_any_scale_keep_their_order(scores):
    kept = diffpose.lift(keypoints(), scores, n=1).scores[indices(LAYOUTS["coco17"], UNION)]
    assert (kept.diff() > 0).all() and kept[0] > 0 and 0.95 < kept[-1] <= 1


def test_cocos_flags_trust_a_hidden_joint_less():
    scores = diffpose.lift(keypoints(), [2, 1, 0] + [2] * 14, n=1).scores
    assert scores[indices(["nose", "left_eye", "right_eye"], UNION)].tolist() == [1, 0.5, 0]


def test_a_third_column_is_a_score_or_a_depth():
    plain = diffpose.lift(keypoints(), n=5)
    assert same_hypotheses(diffpose.lift(np.c_[keypoints(), SCORES], n=5), diffpose.lift(keypoints(), SCORES, n=5))
    assert same_hypotheses(diffpose.lift(np.c_[keypoints(), np.linspace(-90, 60, 17)], n=5), plain)
    in_metres = np.c_[keypoints(), np.linspace(-0.3, 0.2, 17)]
    assert same_hypotheses(diffpose.lift(in_metres, n=5, third_column="depth"), plain)
    with pytest.raises(InputError, match="scores or depths"):
        diffpose.lift(in_metres)


@pytest.mark.parametrize("size", [(1920, 1080), (720, 1280), (800, 1000)])
def test_normalised_coordinates_need_the_size(size):
    with pytest.raises(InputError, match="image_size"):
        diffpose.lift(keypoints() / size)
    in_pixels = diffpose.lift(keypoints(), n=5, image_size=size)
    assert same_hypotheses(diffpose.lift(keypoints() / size, n=5, image_size=size), in_pixels)


def test_y_up_is_told_from_a_handstand(capsys):
    flipped = keypoints() * (1, -1) + (0, 800)
    with pytest.raises(InputError, match="y_axis"):
        diffpose.lift(flipped)
    assert same_hypotheses(diffpose.lift(flipped, n=5, y_axis="up"), diffpose.lift(keypoints(), n=5))
    assert diffpose.lift(flipped, y_axis="down").pose[10, 1] > 500
    handstand = 800 - keypoints()
    handstand[ARMS, 1] = 2 * handstand[SHOULDERS, 1].mean() - handstand[ARMS, 1]
    assert diffpose.lift(handstand).pose[10, 1] > 500
    assert "upside down" in capsys.readouterr().err


def test_y_up_is_asked_about_from_behind_too():
    with pytest.raises(InputError, match="y_axis"):
        diffpose.lift(800 - keypoints())
    assert diffpose.lift(800 - keypoints(), y_axis="down").pose[10, 1] > 500


@pytest.mark.parametrize("layout", ["coco17", "h36m17", "body25", "body25b"])
@pytest.mark.parametrize(
    "parts", [("nose", "eye", "ear", "head", "thorax", "shoulder", "elbow"), ("pelvis", "hip", "knee", "ankle")]
)
def test_part_of_a_body_is_read_rightly_or_refused(layout, parts):
    is_seen = np.array([name.endswith(parts) for name in LAYOUTS[layout]])
    expected = diffpose.lift(keypoints(layout), is_seen, layout, n=1)
    try:
        assert same_hypotheses(diffpose.lift(keypoints(layout), is_seen, n=1), expected)
    except InputError as error:
        assert layout == "h36m17" and "Set the layout" in str(error)


@pytest.mark.parametrize(("real", "stated"), [("h36m17", "coco17"), ("body25b", "body25"), ("body25", "body25b")])
def test_a_layout_that_makes_no_body_is_refused(real, stated):
    with pytest.raises(InputError, match=f"Set the layout to {real}"):
        diffpose.lift(keypoints(real), layout=stated)


@given(st.floats(-np.pi, np.pi), st.sampled_from(["coco17", "h36m17", "body25", "body25b"]))
def test_layouts_that_share_a_count_are_told_apart_from_any_side(heading, layout):
    pose = with_face(turn(standing_pose(), "y", torch.tensor(heading)))
    pixels = 900 * project(pose, torch.tensor([0, 0, 4000.0])) + 400
    person = diffpose.lift(pixels[indices(LAYOUTS[layout], UNION)], n=1)
    assert torch.allclose(person.keypoints[1:7], pixels[1:7])


def test_the_origin_is_a_missing_joint_unless_the_keypoints_are_centred_on_it():
    zeros, holed = keypoints(), keypoints()
    zeros[16], holed[16] = 0, np.nan
    assert torch.equal(diffpose.lift(zeros).hypotheses, diffpose.lift(holed).hypotheses)
    points = keypoints("h36m17")
    centred, plain = (diffpose.lift(each, layout="h36m17").pose for each in (points - points[0], points))
    torch.testing.assert_close(centred, plain, atol=0.1, rtol=0)


def test_a_model_of_heatmaps_does_not_lift():
    with pytest.raises(InputError, match="reads only simulated heatmaps"):
        diffpose.lift(keypoints(), model=diffpose.load(ROOT / "tests/fixtures/run-v1"))


def test_a_batch_gives_a_list():
    first, second = diffpose.lift(np.stack([keypoints(), keypoints() * (1, -1)]).tolist())
    assert first.pose[10, 1] < -500 and second.pose[10, 1] > 500
    assert diffpose.lift(np.empty((0, 17, 2))) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keypoints": np.ones((17, 5))}, "must have shape"),
        ({"keypoints": np.ones((19, 2))}, "19 keypoints a person, unlike any layout"),
        ({"keypoints": np.ones((25, 2)), "layout": "coco17"}, "Did you mean layout='body25'"),
        ({"keypoints": np.full((17, 2), np.nan)}, "0 known body joints"),
        ({"y_axis": "up", "intrinsics": (900, 900, 400, 400)}, "need image_size"),
        ({"keypoints": np.ones((17, 2))}, "in one place"),
        ({"keypoints": "hello"}, "keypoints: cannot be read"),
        ({"scores": np.ones(16)}, "Scores must have shape"),
        ({"layout": "coco"}, "Did you mean 'coco17'"),
        ({"intrinsics": (0, 0, 1, 1)}, "intrinsics must be"),
        ({"n": 10**9}, "from 1 to 1,000,000"),
    ],
)
def test_bad_input_says_why(arguments, message):
    with pytest.raises(InputError, match=message):
        diffpose.lift(**{"keypoints": keypoints()} | arguments)


def test_the_shipped_model_is_small_accurate_and_calibrated(shared):
    assert sum(path.stat().st_size for path in SHIPPED.iterdir()) < 15e6
    cmu = Data("cmu", shared / "mocap/cmu-asfamc.zip").open()
    row = score_model(diffpose.load(), cmu, Scoring("val", frames=300)).summary.iloc[0]
    assert row["mpjpe"] < 50 and row["ece"] < 0.04 and row["symmetry"] < 0.01


def test_a_turned_photo_gives_a_turned_pose():
    (picture,) = draw_clip(TRUTH[None], torch.tensor([0, 0, 4000.0]), 3, "casual", (400, 400))
    for quarter_turns in (0, 1, 2):
        (person,) = diffpose.predict(np.rot90(picture.image, quarter_turns).copy())
        expected = turn(TRUTH, "z", torch.tensor(-quarter_turns * np.pi / 2))
        assert (person.pose - expected).norm(dim=-1).mean() < 130
        assert (person.modes(1).poses[0] - person.pose).norm(dim=-1).mean() < 30
