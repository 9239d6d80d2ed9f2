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


def keypoints(layout="coco17"):
    pixels = 900 * project(with_face(TRUTH), torch.tensor([0, 0, 4000.0])) + 400
    return pixels[indices(LAYOUTS[layout], UNION)].numpy()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_finds_the_pose(layout):
    person = diffpose.lift(keypoints(layout), layout=layout)
    assert (person.pose - TRUTH).norm(dim=-1).mean() < 80
    assert person.hypotheses.shape == (200, 17, 3) and person.spread.shape == (17,) and person.angles.shape == (8, 3)
    assert person.modes(5).probabilities.sum().item() == pytest.approx(1)


@given(st.floats(1e-3, 1e3), st.floats(-1e4, 1e4))
def test_scale_and_position_do_not_matter(scale, shift):
    moved = diffpose.lift(scale * keypoints().astype(float) + shift, n=5)
    torch.testing.assert_close(moved.hypotheses, diffpose.lift(keypoints(), n=5).hypotheses, atol=0.1, rtol=0)


def test_zero_and_nan_both_mean_unknown():
    scores, holed, wild = np.ones(17), keypoints(), keypoints()
    scores[13:], holed[13:], wild[13:] = 0, np.nan, 1e9
    people = [diffpose.lift(wild, scores), diffpose.lift(holed), diffpose.lift(wild, np.where(scores, 1, np.nan))]
    assert all(torch.equal(person.hypotheses, people[0].hypotheses) for person in people)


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
        ({"keypoints": np.ones((17, 3))}, "not in a third column"),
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
    assert row["mpjpe"] < 60 and row["ece"] < 0.04 and row["symmetry"] < 0.01


def test_a_turned_photo_gives_a_turned_pose():
    (picture,) = draw_clip(TRUTH[None], torch.tensor([0, 0, 4000.0]), 3, "casual", (400, 400))
    for quarter_turns in (0, 1, 2):
        (person,) = diffpose.predict(np.rot90(picture.image, quarter_turns).copy())
        expected = turn(TRUTH, "z", torch.tensor(-quarter_turns * np.pi / 2))
        assert (person.pose - expected).norm(dim=-1).mean() < 130
        assert (person.modes(1).poses[0] - person.pose).norm(dim=-1).mean() < 30
