"""Threads, cuts and pickles, from `predict` down; and the geometry of boxes."""

import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

import diffpose
from diffpose.data.mannequin import draw_mannequin
from diffpose.detectors import catalogue
from diffpose.detectors.base import Finder
from diffpose.detectors.boxes import check_boxes, overlap
from diffpose.geometry import standing_pose, turn
from diffpose.prediction.cuts import CutDetector
from diffpose.support.errors import InputError

PHOTO = data.astronaut()[::2, ::2].copy()
BOX = [10, 8, 182, 255]
KEYPOINTS = np.random.default_rng(0).uniform(10, 400, (50, 17, 2))
SMALL = 200_000  # bytes


@pytest.fixture
def two_torch_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def shots():
    """Two people in different rooms, at one place in the picture and facing different ways."""
    poses = turn(standing_pose(), "y", torch.tensor([-0.6, 0.6]))
    return [draw_mannequin(pose, torch.tensor([0, 0, 4000.0]), seed) for pose, seed in zip(poses, (3, 1))]


def video(images, **options):
    return list(diffpose.stream(images, n=8, fps=30, **options))


def cuts_in(images):
    cuts = CutDetector()
    return [step for step, image in enumerate(images) if cuts.starts_shot(image)]


def test_threads_give_the_results_of_one_and_keep_torchs_count(two_torch_threads):
    def work(shift):
        image = np.roll(PHOTO, 5 * shift, axis=1)
        people = video([image] * 3)[-1].people if shift % 2 else diffpose.predict(image, n=8)
        return torch.stack([person.hypotheses for person in people]), torch.get_num_threads()

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(8)))
    for shift, (hypotheses, count) in enumerate(together):
        assert torch.equal(hypotheses, work(shift)[0])
        assert count == 2
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == 2


def test_a_finder_is_one_class_and_one_line(monkeypatch):
    class Twice(Finder):
        def __init__(self, weights):
            self.boxes = np.array([BOX, BOX])

        def find(self, image):
            return self.boxes

    monkeypatch.setitem(catalogue.FINDERS, "twice", Twice)
    found = diffpose.predict(PHOTO, n=4, finder="twice")
    boxed = diffpose.predict(PHOTO, [BOX, BOX], n=4)
    assert len(found) == 2 and torch.equal(found[1].hypotheses, boxed[1].hypotheses)


@pytest.mark.parametrize("boxed", [False, True])
def test_a_cut_starts_new_identities_and_is_not_smoothed_across(shots, boxed):
    first, second = ([shot.image] * 3 for shot in shots)
    boxes = shots[0].box if boxed else None
    frames = video(first + second, boxes=boxes)
    assert [[person.identity for person in frame.people] for frame in frames] == [[0]] * 3 + [[1]] * 3
    assert torch.equal(frames[2].people[0].pose, video(first, boxes=boxes)[2].people[0].pose)


def test_cuts_are_seen_between_bars_and_through_a_black_frame():
    pictures = [data.astronaut()[:240, :320], data.coffee()[:240, :320]]
    assert cuts_in(np.pad(picture, ((0, 0), (300, 300), (0, 0))) for picture in pictures) == [1]
    assert cuts_in([pictures[0], 0 * pictures[0], pictures[1]]) == [2]


@given(st.integers(-50, 50), st.integers(-30, 30), st.floats(0.5, 1.5))
def test_a_shaken_camera_and_a_new_exposure_are_no_cut(dx, dy, gain):
    scene = data.astronaut()
    moved = scene[100 + dy : 400 + dy, 60 + dx : 460 + dx]
    assert cuts_in([scene[100:400, 60:460], (gain * moved).clip(0, 255).astype(np.uint8)]) == []


def test_real_footage_is_cut_only_where_clips_are_joined(shared):
    def clip(name, start, stop):
        with av.open(str(shared / "footage" / name)) as container:
            for frame in islice(container.decode(video=0), start, stop):
                yield frame.to_ndarray(format="rgb24", width=320, height=180)

    lens_flare = clip("outdoor-unlabelled.mp4", 155, 185)
    joined = [*lens_flare, *clip("val/parkour-sv01_PKFC.mp4", 0, 30), *clip("two-people-unlabelled.mp4", 0, 10)]
    assert cuts_in(joined) == [30, 60]


@pytest.mark.parametrize("way", ["photo", "video", "batch", "loaded"])
def test_a_pickled_person_is_small_and_whole(way):
    person = {
        "photo": lambda: diffpose.predict(data.astronaut())[0],
        "video": lambda: video([PHOTO] * 3)[1].people[0],
        "batch": lambda: diffpose.lift(KEYPOINTS, layout="coco17")[7],
        "loaded": lambda: diffpose.lift(KEYPOINTS[0], layout="coco17", model=diffpose.load(device="cpu")),
    }[way]()
    pickled = pickle.dumps(person)
    assert len(pickled) < SMALL
    assert person.hypotheses.untyped_storage().nbytes() == person.hypotheses.nbytes
    for same in (pickle.loads(pickled), copy.deepcopy(person)):
        assert torch.equal(same.pose, person.pose) and torch.equal(same.spread, person.spread)
        assert torch.equal(same.modes(3).poses, person.modes(3).poses)
        assert torch.equal(same.projected, person.projected)


def test_a_changed_person_has_no_stale_values():
    person = diffpose.lift(KEYPOINTS[0], layout="coco17")
    spread = person.spread
    with pytest.raises(dataclasses.FrozenInstanceError):
        person.hypotheses = 2 * person.hypotheses
    doubled = dataclasses.replace(person, hypotheses=2 * person.hypotheses)
    assert torch.allclose(doubled.spread, 2 * spread, atol=0.5)


@given(st.lists(st.floats(), min_size=4, max_size=4))
def test_a_box_is_refused_or_has_an_area(box):
    x0, y0, x1, y1 = box
    if -1e6 <= x0 < x1 <= 1e6 and -1e6 <= y0 < y1 <= 1e6:
        assert check_boxes(box).tolist() == [box]
    else:
        with pytest.raises(InputError, match="is not a box"):
            check_boxes(box)


@given(st.lists(st.tuples(*[st.integers(0, 9)] * 2, *[st.integers(1, 9)] * 2), min_size=2, max_size=2))
def test_overlap_counts_shared_pixels(rectangles):
    masks = np.zeros((2, 20, 20), bool)
    for mask, (x, y, width, height) in zip(masks, rectangles):
        mask[y : y + height, x : x + width] = True
    boxes = np.array([[x, y, x + width, y + height] for x, y, width, height in rectangles])
    assert overlap(*boxes) == pytest.approx(masks.all(0).sum() / masks.any(0).sum())
