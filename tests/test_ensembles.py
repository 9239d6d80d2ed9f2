"""A photo gets several passes of BlazePose for each person."""

import numpy as np
import pytest
import torch
from skimage import data

from diffpose.detectors import blazepose
from diffpose.detectors.blazepose import BlazePose
from diffpose.prediction.predictor import Predictor
from diffpose.skeleton import JOINTS, LIMB_JOINTS, mirrored

PHOTO = data.camera()[..., None].repeat(3, -1)
BOX = np.array([0.0, 60, 330, 512])


@pytest.fixture(scope="module")
def detector():
    return BlazePose(threads=1)


def test_a_mirror_image_gives_the_mirrored_pose(detector):
    (plain,) = Predictor(BOX, detector=detector).photo(PHOTO).people
    flipped_box = [511 - BOX[2], BOX[1], 511 - BOX[0], BOX[3]]
    (flipped,) = Predictor(flipped_box, detector=detector).photo(PHOTO[:, ::-1]).people
    flipped_back = flipped.pose[mirrored(JOINTS)] * torch.tensor([-1, 1, 1])
    apart = (plain.pose - flipped_back)[LIMB_JOINTS].norm(dim=-1).mean()
    assert apart < plain.spread[LIMB_JOINTS].mean() / 4


@pytest.mark.parametrize("n", [1, 11])
def test_any_number_of_hypotheses_is_shared_among_the_passes(detector, n):
    (person,) = Predictor(BOX, n=n, detector=detector).photo(PHOTO).people
    assert person.hypotheses.shape == (n, 17, 3) and person.confidence == 1


def test_the_quick_search_is_not_refined(detector):
    (found,) = detector.detect(PHOTO)
    assert detector.refine(PHOTO, [found])[0] is found


def test_in_a_crowd_only_the_largest_get_an_ensemble(detector, monkeypatch):
    monkeypatch.setattr(blazepose, "_MOST_ENSEMBLES", 1)
    image = np.hstack([np.pad(data.astronaut()[::2, ::2], [(256, 0), (0, 0), (0, 0)]), data.astronaut()])
    boxes = np.array([[10, 263, 182, 512], [276, 15, 621, 512]])
    small, large = detector.refine(image, detector.detect(image, boxes))
    assert (len(small.passes), len(large.passes)) == (2, 8)
    assert small.keypoints[0, 0] < 256 < large.keypoints[0, 0]
