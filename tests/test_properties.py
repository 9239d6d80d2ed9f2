"""Properties of geometry and metrics, on generated input."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from diffpose.angles import joint_angles
from diffpose.geometry import from_bones, geometric_median, rotate, standing_pose, to_bones, turn
from diffpose.metrics import calibration_error, score, truth_ranks
from diffpose.model.variables import JointVariables
from diffpose.speed.straightforward import straightforward_scores
from diffpose.support.errors import InputError

seeds = st.integers(0, 2**31)
rotations = st.tuples(*[st.floats(-3, 3, width=32)] * 3).map(torch.tensor)


def poses(seed, *shape, scatter=100):
    drawn = standing_pose() + scatter * torch.randn(*shape, 17, 3, generator=torch.Generator().manual_seed(seed))
    return drawn - drawn[..., :1, :]


@given(seeds, rotations)
def test_rotation_agrees_with_scipy(seed, rotation):
    pose = poses(seed)
    np.testing.assert_allclose(
        rotate(pose, rotation), Rotation.from_rotvec(rotation.numpy()).apply(pose.numpy()), atol=0.01
    )
    for axis, unit in zip("xyz", torch.eye(3)):
        assert_close(turn(pose, axis, rotation[0]), rotate(pose, unit * rotation[0]), atol=0.01, rtol=0)


@given(seeds)
def test_bones_and_the_pose_vector_lose_nothing(seed):
    pose = poses(seed, 3)
    pose[:, 4] = -pose[:, 1]
    assert_close(from_bones(to_bones(pose)), pose, atol=0.01, rtol=0)
    assert_close(JointVariables().decode(JointVariables().encode(pose)), pose, atol=0.01, rtol=0)


@given(seeds, rotations, st.floats(0.5, 2))
def test_alignment_and_angles_ignore_a_similarity(seed, rotation, scale):
    hypotheses, truth = poses(seed, 2, 5), poses(seed + 1, 2)
    moved = scale * rotate(hypotheses, rotation)
    np.testing.assert_allclose(score(moved, truth)["pa_mpjpe"], score(hypotheses, truth)["pa_mpjpe"], atol=0.01)
    up = torch.tensor([0.0, -1, 0])
    assert_close(joint_angles(moved, rotate(up, rotation)), joint_angles(hypotheses, up), atol=0.01, rtol=0)


@given(seeds, st.sampled_from([1, 100, 10_000]), st.sampled_from([(1, 1, 1), (1, 1, -1), (1, 1, 0), (0, 1, 0)]))
def test_closed_forms_agree_with_the_svd_on_mirrored_flat_and_thin_poses(seed, scatter, squash):
    hypotheses, truth = poses(seed, 4, 3, scatter=scatter) * torch.tensor(squash), poses(seed + 1, 4, scatter=1)
    ours = score(hypotheses, truth)
    for name, expected in straightforward_scores(hypotheses.double(), truth.double()).items():
        np.testing.assert_allclose(ours[name], expected, rtol=1e-4, atol=1 if name == "cps" else 0.01)


@given(seeds, st.integers(2, 30))
def test_energy_score_and_ece_follow_their_definitions(seed, count):
    hypotheses, truth = poses(seed, 6, count), poses(seed + 1, 6)
    flat = hypotheses[0].flatten(1)
    energy = ((flat - truth[0].flatten()).norm(dim=1).mean() - pdist(flat).mean() / 2) / 17**0.5
    assert score(hypotheses, truth)["energy"][0] == pytest.approx(float(energy), abs=0.05)

    median, levels = hypotheses.quantile(0.5, 1), torch.linspace(0, 1, 21)
    radii = (hypotheses - median[:, None]).norm(dim=-1).quantile(levels, 1)
    frequency = (radii > (truth - median).norm(dim=-1))[..., 1:].float().mean(1).quantile(0.5, 1)
    assert calibration_error(truth_ranks(hypotheses, truth)) == pytest.approx(
        (frequency - levels).abs().mean().item(), abs=1e-5
    )


@given(seeds, st.floats(0.28, 1.3), st.sampled_from([1000, 25.4, 10]), st.integers(0, 2))
def test_any_body_is_scored_in_millimetres_and_refused_in_other_units(seed, size, unit_mm, example):
    hypotheses = size * poses(seed, 3, 5, scatter=20)  # from a newborn to 2.2 m
    truth = size * poses(seed + 1, 3, scatter=20)
    assert score(hypotheses, truth)["mpjpe"].between(10 * size, 100 * size).all()
    with pytest.raises(InputError, match="hypotheses must be in millimetres"):
        score(hypotheses / 1000, truth)
    hypotheses[example] /= unit_mm
    truth[example] /= unit_mm
    with pytest.raises(InputError, match=f"truth must be in millimetres.*example {example}"):
        score(hypotheses, truth)


@given(seeds)
def test_the_geometric_median_is_nearer_than_the_mean(seed):
    cloud = torch.cat([poses(seed, 30, scatter=10), poses(seed, 10, scatter=500)])
    assert (
        (cloud - geometric_median(cloud)).norm(dim=-1).mean(0) <= (cloud - cloud.mean(0)).norm(dim=-1).mean(0)
    ).all()
