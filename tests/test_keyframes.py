"""The pipeline from frames to people, and when the tracker searches."""

import threading
from itertools import count, islice

import numpy as np
import pytest
import torch
from skimage import data

from diffpose.detectors.base import Crop, Detection, Detector
from diffpose.io.frames import VideoFrame
from diffpose.io.sequences import read_frames
from diffpose.observation import Observation
from diffpose.prediction.drawing import shipped_model
from diffpose.prediction.keyframes import MAX_LAG, analyse
from diffpose.prediction.predictor import Predictor
from diffpose.prediction.tracking import PATIENCE_SECONDS, REFUTED_SECONDS, STILL_SECONDS, Tracker
from diffpose.skeleton import COCO
from diffpose.support.errors import InputError

PHOTO = data.astronaut()[::2, ::2].copy()
BOX = [10, 8, 182, 255]


def analysed(pictures, fps, **options):
    return analyse(read_frames(pictures, fps), Predictor(BOX, n=8, **options), "clip")


@pytest.mark.parametrize(("fps", "most_analysed"), [(10, 30), (60, 12), (1000, 3)])
def test_every_frame_comes_back_and_the_ends_are_analysed(fps, most_analysed):
    frames = list(analysed([PHOTO] * 30, fps))
    assert [frame.picture.number for frame in frames] == list(range(30))
    people = [person for frame in frames for person in frame.people or []]
    assert most_analysed * 2 / 3 <= len(people) <= most_analysed
    assert (people[0].frame, people[-1].frame, people[-1].time, people[-1].source) == (0, 29, 29 / fps, "clip")


def test_hypotheses_share_their_noise_across_batches_and_repeat_exactly():
    first, again = (torch.stack([frame.people[0].hypotheses for frame in analysed([PHOTO] * 9, 10)]) for _ in range(2))
    assert torch.equal(first, again)
    deviations = (first - first.mean(1, keepdim=True)).flatten(1)
    assert torch.corrcoef(deviations).min() > 0.6


@pytest.mark.parametrize("n", [5, 1500])
def test_the_same_noise_gives_each_image_what_it_gets_alone(n):
    model = shipped_model()
    heatmaps = torch.rand(3, len(model.joints), 64, 64, generator=torch.Generator().manual_seed(0)) ** 50
    drawn = model.with_candidates(Observation(heatmaps=heatmaps), 1, torch.Generator().manual_seed(0))
    for seen in (heatmaps, drawn):
        together = model.sample(seen, n, precision="float32", same_noise=True)
        assert torch.allclose(together[2:], model.sample(seen[2:], n, precision="float32"), atol=0.1)


def test_an_endless_loop_is_read_by_the_caller_a_little_ahead_and_closing_stops_the_workers():
    def webcam():
        for _ in count():
            readers.append(threading.current_thread())
            yield PHOTO

    readers = []
    threads_before = set(threading.enumerate())
    frames = analysed(webcam(), 1000)
    assert len(list(islice(frames, 100))) == 100
    frames.close()
    assert len(readers) <= 100 + MAX_LAG and set(readers) == {threading.current_thread()}
    assert set(threading.enumerate()) <= threads_before


def test_an_error_comes_after_every_frame_before_it():
    frames = []
    with pytest.raises(InputError, match="Frame 6"):
        frames.extend(analysed([PHOTO] * 6 + [None], 60))
    assert len(frames) == 6 and frames[-1].people


@pytest.mark.parametrize("cut", [4, 5, 6])
def test_a_cut_is_placed_exactly_among_skipped_frames(cut):
    frames = list(analysed([PHOTO] * cut + [data.coffee()[:256, :256]] * 3, 60))
    assert [frame.shot for frame in frames] == [0] * cut + [1] * 3
    assert frames[cut - 1].people and frames[cut].people is not None


def test_a_picture_of_another_shape_starts_a_shot():
    frames = [VideoFrame(number, number / 30, image) for number, image in enumerate([PHOTO, PHOTO[:, :240]])]
    assert [frame.shot for frame in analyse(frames, Predictor(BOX, n=2))] == [0, 1]


class Glances(Detector):
    """Sees whoever is in `people`, by place and confidence, and counts its searches. Only the first is real."""

    name = "glances"
    joints = COCO

    def __init__(self, people):
        self.people = people
        self.glances = 0
        self.full_searches = 0

    def _detections(self):
        heights = torch.linspace(10, 90, 17)
        return [
            Detection(None, Crop(x, 50, 100), torch.stack([0 * heights + x, heights], 1), torch.ones(17), None, sure)
            for x, sure in self.people.items()
        ]

    def glance(self, image):
        self.glances += 1
        return self._detections()

    def detect(self, image, boxes=None):
        self.full_searches += 1
        return self._detections()[:1]

    def follow(self, image, previous):
        return previous


def scene(*places):
    image = np.zeros((100, 400, 3), np.uint8)
    for x in places:
        image[10:90, x - 8 : x + 8] = 200
    return image


def test_still_scenery_is_seldom_searched_and_a_newcomer_is_found_within_a_second():
    detector = Glances({50: 0.95})
    tracker = Tracker(detector)
    for time in np.arange(0, STILL_SECONDS + 1, 0.25):
        tracker.step(scene(50), time)
    assert detector.glances == 2
    detector.people[300] = 0.95
    assert list(tracker.step(scene(50, 300), STILL_SECONDS + 1)) == [0, 1]


@pytest.mark.parametrize(("flickers", "full_searches"), [(False, 0), (True, 2)])
def test_a_doubtful_figure_is_asked_about_only_if_it_stirs_and_then_seldom(flickers, full_searches):
    detector = Glances({50: 0.95})
    tracker = Tracker(detector)
    for second in range(round(1.5 * REFUTED_SECONDS)):
        image = scene(50) if flickers and second % 2 else scene(50, 300)
        assert list(tracker.step(image, second)) == [0]
        detector.people[300] = 0.7
    assert detector.full_searches == full_searches


@pytest.mark.parametrize(("later_confidence", "full_searches"), [(0.95, 0), (0.6, 1)])
def test_someone_who_walks_in_is_given_time_to_become_plain(later_confidence, full_searches):
    detector = Glances({})
    tracker = Tracker(detector)
    tracker.step(scene(), 0)
    detector.people[50] = 0.6
    assert not tracker.step(scene(50), 1)
    detector.people[50] = later_confidence
    assert tracker.step(scene(50), 1 + PATIENCE_SECONDS)
    assert detector.full_searches == full_searches
