"""Simulated keypoint sequences, and pictures that cost little to track."""

import json

import numpy as np
import torch

from diffpose.geometry import with_face
from diffpose.prediction.ground.walker import simulate_walk
from diffpose.skeleton import COCO, UNION, indices

LENS = (900, 900, 360, 640)  # the simulated walk's
_COCO = indices(COCO, UNION)


def walk(seconds=1.0, rate=30, **options):
    """The true track, and its COCO keypoints `(T, 17, 2)`."""
    truth = simulate_walk(seconds, rate, **options)
    return truth, truth.keypoints[:, _COCO].double().numpy()


def keypoints_of(poses):
    """COCO keypoints of `poses`, four metres from the camera."""
    points = with_face(poses)[:, _COCO] + torch.tensor([0, 0, 4000.0])
    return (LENS[0] * points[..., :2] / points[..., 2:]).double().numpy() + LENS[2:]


def write_openpose(folder, frames, name="walk"):
    """A file for each of `frames`, which is a list of people `(17, 2)`. The numbers are not padded."""
    folder.mkdir(exist_ok=True)
    for number, people in enumerate(frames):
        entries = [{"pose_keypoints_2d": np.c_[person, np.full(17, 0.9)].ravel().tolist()} for person in people]
        (folder / f"{name}_{number}_keypoints.json").write_text(json.dumps({"people": entries}))
    return folder
