"""The benchmark on footage, in folders of our own."""

import numpy as np
import pytest
from video_fixtures import film

from diffpose.evaluation.footage import plot_worst, score_footage
from diffpose.evaluation.footage.clips import write_demo
from diffpose.geometry import standing_pose
from diffpose.support.errors import InputError

TRUTH = standing_pose().repeat(2, 1, 1).numpy()


def empty_clip(path, frames=2, **arrays):
    film(path.with_suffix(".mp4"), np.full((frames, 48, 64, 3), 128, np.uint8))
    np.savez(path, **arrays)


def test_clips_count_alike_and_finding_nobody_shows(tmp_path):
    wrong = TRUTH.copy()
    wrong[:, 13, 2] += 120  # one wrist of 12 joints
    empty_clip(tmp_path / "gym-a.npz", truth=TRUTH, peer=wrong, fps=10, intrinsics=np.ones(4))
    empty_clip(tmp_path / "gym-b.npz", 6, truth=TRUTH.repeat(3, 0), peer=2 * TRUTH.repeat(3, 0) + 7)
    scores = score_footage(tmp_path)
    by_clip = scores.by_clip["error"]
    assert by_clip["gym", "peer", "gym-a"] == pytest.approx(10, abs=5)
    assert scores.summary["error"]["gym", "peer"] == pytest.approx(by_clip["gym", "peer", "gym-a"] / 2, abs=1e-3)
    assert scores.summary["found"]["gym"].to_dict() == {"diffpose as photos": 0, "diffpose as video": 0, "peer": 1}
    assert not any(ax.images for ax in plot_worst(scores).axes)


def test_wrong_footage_is_refused_by_name(tmp_path):
    empty_clip(tmp_path / "a.npz", poses=TRUTH)
    with pytest.raises(InputError, match=r"a\.npz: .*'truth' is missing"):
        score_footage(tmp_path)
    empty_clip(tmp_path / "a.npz", truth=TRUTH, peer=TRUTH[:1])
    with pytest.raises(InputError, match="peer has shape"):
        score_footage(tmp_path)

    (tmp_path / "a.npz").unlink()
    write_demo(tmp_path, frames=3)
    np.savez(tmp_path / "rendered-turn.npz", truth=TRUTH)
    with pytest.raises(InputError, match="more frames than its truth"):
        score_footage(tmp_path, ways=["video"])
