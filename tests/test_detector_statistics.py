"""Measuring a detector on photos with 2D labels, laid out as LSP Extended is."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat

from diffpose.candidates import Candidates
from diffpose.data.mannequin import draw_mannequin
from diffpose.data.synthetic.augmentation import swap_sides
from diffpose.data.synthetic.detector_statistics import fit_statistics, look_at_lsp
from diffpose.detectors.blazepose import BlazePose
from diffpose.geometry import standing_pose
from diffpose.skeleton import COCO, UNION, indices
from diffpose.support.errors import InputError

LSP = (
    *("right_ankle", "right_knee", "right_hip", "left_hip", "left_knee", "left_ankle"),
    *("right_wrist", "right_elbow", "right_shoulder", "left_shoulder", "left_elbow", "left_wrist"),
    *("thorax", "head"),
)


@pytest.fixture
def lsp(tmp_path):
    """One rendered photo, whose right ankle has no label."""
    picture = draw_mannequin(standing_pose(), torch.tensor([0.0, 0, 5000]), seed=0, clutter=False)
    (tmp_path / "images").mkdir()
    Image.fromarray(picture.image).save(tmp_path / "images/im00001.jpg")
    joints = np.column_stack([picture.keypoints[indices(LSP, UNION)], np.arange(len(LSP)) > 0])
    savemat(tmp_path / "joints.mat", {"joints": joints[..., None]})
    return tmp_path


def test_labels_lie_on_their_joints_peaks(lsp):
    candidates, labels = look_at_lsp(lsp, range(1, 2), BlazePose(threads=1, search="single"))
    errors = (candidates.xy[0, :, 0] - labels[0]).norm(dim=-1)
    unlabelled = {joint for joint, error in zip(COCO, errors) if error.isnan()}
    assert unlabelled == {*COCO[:5], "right_ankle"}
    assert errors.nanmedian() < 2


def test_photos_beyond_the_labels_are_refused(lsp):
    with pytest.raises(InputError, match="joints.mat: cannot be read as LSP Extended's labels"):
        look_at_lsp(lsp, range(1, 3), BlazePose(threads=1))


def test_known_mistakes_are_recovered():
    generator = torch.Generator().manual_seed(0)
    count = 600
    labels = 64 * torch.rand(count, len(COCO), 2, generator=generator)
    swapped = torch.arange(count) % 5 == 0
    peaks = torch.where(swapped[:, None, None], swap_sides(labels, COCO), labels)
    peaks = peaks + torch.randn(peaks.shape, generator=generator)
    offsets = 1.5 * torch.randn(count, len(COCO), 32, 2, generator=generator)
    offsets[:, :, 0] = 0
    height = 0.5 + 0.4 * torch.rand(count, len(COCO), 1, generator=generator)
    value = height * (-offsets.square().sum(-1) / 4.5).exp()

    found = fit_statistics(Candidates(peaks[:, :, None] + offsets, value), labels)
    clarity = torch.tensor(0.7)
    assert found.sides_swapped.at(clarity) == pytest.approx(0.2, abs=0.02)
    assert found.legs_swapped.at(clarity) < 0.01 and found.lost.at(clarity) < 0.01
    assert found.log_error.at(clarity.view(1, 1))[0].exp().item() == pytest.approx(1.1, abs=0.1)
