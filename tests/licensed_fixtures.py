"""Small synthetic data sets in the real containers: CDF, MP4, HDF5 .mat and PyTables.

A frame's grey level encodes its number, and each label encodes its recording, frame and joint, so that a test can tell
where any stored row came from. Run as a script, this prepares a store with the stand-in detector.
"""

import io
import sys
import time
import zlib
from functools import cache
from itertools import product
from pathlib import Path

import av
import h5py
import numpy as np
import tables
import torch
from cdflib.cdfwrite import CDF
from PIL import Image

from diffpose.data.licensed.h36m import ACTIONS, CAMERAS
from diffpose.data.licensed.preparation import prepare
from diffpose.detectors.hrnet import HRNet

ALL_SUBJECTS = ("S1", "S5", "S6", "S7", "S8", "S9", "S11")
LAYOUTS = {
    "fetched": ("Poses_D2_Positions", "Poses_D3_Positions_mono"),
    "official": ("MyPoseFeatures/D2_Positions", "MyPoseFeatures/D3_Positions_mono"),
}
IRREGULAR = {  # the names of takes 0 and 1: all the test subjects' irregular ones, and one of each other kind
    ("S1", "Photo"): ("TakingPhoto", "TakingPhoto 1"),
    ("S1", "WalkDog"): ("WalkingDog", "WalkingDog 1"),
    ("S5", "Waiting"): ("Waiting 2", "Waiting 1"),
    ("S6", "Waiting"): ("Waiting", "Waiting 3"),
    ("S9", "Discussion"): ("Discussion 2", "Discussion 1"),
    ("S11", "Discussion"): ("Discussion 2", "Discussion 1"),
    ("S11", "Greeting"): ("Greeting", "Greeting 2"),
    ("S11", "Phoning"): ("Phoning 3", "Phoning 2"),
    ("S11", "Smoking"): ("Smoking", "Smoking 2"),
}


class StandIn(HRNet):
    """A detector whose heatmaps are the crop's grey levels over 255."""

    def __init__(self, name="hrnet-finetuned", seconds_per_batch=0.0):
        self.name, self.weights_sha256, self.batch_size = name, "0" * 64, 3
        self.seconds_per_batch, self.crops_seen = seconds_per_batch, 0

    def heatmaps(self, crops):
        self.crops_seen += len(crops)
        time.sleep(self.seconds_per_batch)
        return (crops[:, :1, ::4, ::4] * 0.229 + 0.485).expand(-1, 16, -1, -1)


def grey(frame):
    return 20 + 8 * (frame % 28)


def poses(name, frames, joints):
    return np.random.default_rng(zlib.crc32(name.encode())).normal([0, 0, 5000], 300, (frames, joints, 3)).astype("f4")


def keypoints(frames, joints):
    return np.tile(np.linspace([20, 10], [40, 50], joints), (frames, 1, 1))


@cache
def video(frames):
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=50, width=64, height=64, options={"qp": "0"})
        for frame in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 64, 3), grey(frame), np.uint8))))
        container.mux(stream.encode())
    return buffer.getvalue()


def write_cdf(path, points):
    values = points.reshape(1, len(points), -1).astype("f4")
    variable = {"Variable": "Pose", "Data_Type": CDF.CDF_FLOAT, "Num_Elements": 1, "Rec_Vary": True, "Compress": 0}
    with CDF(path, {"Majority": "row_major"}, delete=True) as file:
        file.write_var(variable | {"Dim_Sizes": list(values.shape[1:])}, var_data=values)


def write_h36m(root, subjects=ALL_SUBJECTS, actions=ACTIONS, cameras=CAMERAS, frames=8, layout="fetched"):
    for subject in subjects:
        flat, spatial, videos = (root / subject / folder for folder in (*LAYOUTS[layout], "Videos"))
        for folder in (flat, spatial, videos):
            folder.mkdir(parents=True, exist_ok=True)
        (videos / "_ALL.54138969.mp4").touch()
        (flat / "._Eating.54138969.cdf").touch()  # what macOS leaves on a shared drive
        for action, camera, take in product(actions, cameras, (0, 1)):
            name = f"{IRREGULAR.get((subject, action), (action, f'{action} 1'))[take]}.{camera}"
            write_cdf(flat / f"{name}.cdf", keypoints(frames, 32))
            write_cdf(spatial / f"{name}.cdf", poses(f"{subject}/{name}", frames, 32))
            corrupt = (subject, name) == ("S11", "Directions.54138969")
            (videos / f"{name}.mp4").write_bytes(video(frames)[: 200 if corrupt else None])
    return root


def write_3dhp(root, frames=6):
    """Sequence n has its frames from n - 1 on marked valid."""
    for number in range(1, 7):
        pictures = root / f"TS{number}/imageSequence"
        pictures.mkdir(parents=True)
        (pictures / ".DS_Store").touch()
        for frame in range(frames):
            Image.new("RGB", (64, 64), (grey(frame),) * 3).save(pictures / f"img_{frame + 1:06d}.jpg")
        with h5py.File(pictures.parent / "annot_data.mat", "w", userblock_size=512) as file:  # as MATLAB 7.3 does
            file["valid_frame"] = (np.arange(frames) >= number - 1).astype(float)[:, None]
            file["annot2"] = keypoints(frames, 17)[:, None]
            file["annot3"] = np.zeros((frames, 1, 17, 3))
            file["univ_annot3"] = poses(f"TS{number}", frames, 17)[:, None]
    return root


def write_authors_file(path, dataset, splits, filters=None):
    """`splits` maps "train" and "test" to rows, each a dict of the authors' columns."""
    columns = {
        "action": tables.StringCol(16 if dataset == "h36m" else 4),
        "subject": tables.StringCol(3 if dataset == "h36m" else 4),
        "subaction": tables.StringCol(1),
        "cam": tables.StringCol(8),
        "frame_orig": tables.IntCol(4),
        "hardsubset": tables.BoolCol(1),
        "heatmap": tables.Float16Col(shape=(16, 64, 64)),
    }
    shapes = {
        "h36m": {"gt_3d": (3, 17), "gt_2d": (2, 17), "argmax_2d": (2, 16), "gt_2d_image_coords": (2, 32)},
        "3dhp": {"gt_3d": 51, "gt_3d_uni": 51, "gt_2d": 34, "argmax_2d": 32},
    }
    columns |= {name: tables.Float32Col(shape=shape) for name, shape in shapes[dataset].items()}
    with tables.open_file(path, "w", filters=filters) as file:
        for split, rows in splits.items():
            table = file.create_table("/dataset", f"{split}set", columns, createparents=True)
            for row in rows:
                for column, value in row.items():
                    table.row[column] = value
                table.row.append()
            table.flush()
    return path


if __name__ == "__main__":
    torch.set_num_threads(1)
    prepare("h36m", sys.argv[1], StandIn(seconds_per_batch=float(sys.argv[3])), Path(sys.argv[2]), allow_missing=True)
