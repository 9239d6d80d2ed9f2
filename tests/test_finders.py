"""Who is found in a photo or a video, and what happens without the hub."""

import json
import sys
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data

from diffpose.detectors import catalogue
from diffpose.detectors.base import Crop, Detection, Detector
from diffpose.detectors.catalogue import WithFinder, default_detector, load_finder
from diffpose.detectors.detr import DETR
from diffpose.detectors.screening import by_prominence
from diffpose.io.videos import read_video
from diffpose.prediction.tracking import REFUTED_SECONDS, Tracker
from diffpose.skeleton import COCO
from diffpose.support.errors import InputError


def footage_frame(shared, clip, number):
    return next(frame.image for frame in read_video(shared / f"footage/val/{clip}.mp4") if frame.number == number)


def test_labelled_people_are_found_once_each(shared):
    labels = json.loads((shared / "photos/test_coco.json").read_text())["annotations"]
    found = 0
    for path in (shared / "photos").glob("*.jpg"):
        people = default_detector().detect(np.array(Image.open(path).convert("RGB")))
        here = [label for label in labels if label["image_id"] == int(path.stem)]
        assert len(people) <= len(here) and all(0.5 <= person.confidence <= 1 for person in people)
        for label in (label for label in here if label["num_keypoints"]):
            truth = np.reshape(label["keypoints"], (17, 3))
            apart = [np.linalg.norm(person.keypoints.numpy() - truth[:, :2], axis=1) for person in people]
            matches = sum(np.median(each[truth[:, 2] > 0]) < 0.1 * max(label["bbox"][2:]) for each in apart)
            assert matches <= 1
            found += matches
    assert found >= 11  # of 12


def test_a_small_person_in_a_wide_picture_is_found_after_the_large_one():
    image = np.full((512, 1400, 3), 170, np.uint8)
    image[:, 888:] = data.astronaut()
    image[400:503, 40:143] = data.camera()[::5, ::5, None]
    large, small = default_detector().detect(image)
    assert large.keypoints[0, 0] > 888 and small.keypoints[0, 0] < 143


def test_a_tripod_is_nobody_in_a_photo_or_a_video(shared):
    image = footage_frame(shared, "parkour-sv04_PKFC", 0)
    assert len(load_finder("blazepose").detect(image)) == 2
    (person,) = default_detector().detect(image)
    (tracked,) = Tracker(default_detector()).step(image, 0).values()
    assert min(person.keypoints[0, 0], tracked.keypoints[0, 0]) > image.shape[1] / 4  # the tripod is at the left edge


@pytest.mark.parametrize("image", [np.zeros((1, 1, 3), np.uint8), np.ones((2, 900, 3), np.uint8), data.chelsea()])
def test_nobody(image):
    assert default_detector().detect(image) == []


def standing(x, height=80, confidence=1.0):
    keypoints = torch.stack([torch.full((17,), float(x)), torch.linspace(0, height, 17)], 1)
    return Detection(torch.empty(0), Crop(x, height / 2, height), keypoints, torch.ones(17), confidence=confidence)


def test_the_subject_comes_before_the_doubtful_the_distant_and_the_cut_off():
    subject = standing(50, height=80, confidence=0.95)
    cut_off = standing(10, height=400)
    cut_off = replace(cut_off, keypoints=cut_off.keypoints + torch.tensor([0, 70]))
    people = [standing(20, height=100, confidence=0.55), standing(90, height=20), cut_off, subject]
    assert by_prominence(people, np.zeros((100, 100, 3)))[0] is subject


class Scripted(Detector):
    """A glance sees `glanced`, and the full search sees `real`."""

    name = "scripted"
    joints = COCO

    def __init__(self, glanced, real):
        self.glanced = glanced
        self.real = real
        self.full_searches = 0

    def glance(self, image):
        return self.glanced

    def detect(self, image, boxes=None):
        self.full_searches += 1
        return self.real

    def follow(self, image, previous):
        return replace(previous, confidence=1.0)


def track(detector, seconds):
    """Each frame's confidences by place, at two frames a second."""
    tracker = Tracker(detector)
    frames = [tracker.step(np.zeros((100, 400, 3), np.uint8), time) for time in np.arange(0, seconds, 0.5)]
    return [{seen.crop.x: seen.confidence for seen in frame.values()} for frame in frames]


def test_sure_people_are_tracked_without_a_second_opinion():
    detector = Scripted(glanced=[standing(50, confidence=0.95)], real=[])
    assert track(detector, 3) == [{50: 0.95}] * 6 and detector.full_searches == 0


def test_a_shadow_is_never_tracked_and_seldom_asked_about():
    doubtful = [standing(50, confidence=0.6), standing(300, confidence=0.7)]
    detector = Scripted(glanced=doubtful, real=[standing(51, confidence=0.9)])
    assert all(frame == {50: 0.9} for frame in track(detector, 1.5 * REFUTED_SECONDS))
    assert detector.full_searches == 1


@pytest.mark.parametrize("finder", catalogue.FINDERS)
def test_every_finder_serves_a_video(finder):
    tracker = Tracker(WithFinder(default_detector(), finder=finder))
    assert [list(tracker.step(data.astronaut(), time)) for time in (0, 0.1, 1.1)] == [[0]] * 3


@pytest.fixture
def no_hub(monkeypatch):
    """An empty cache, a hub that cannot be reached, and nothing loaded yet. Gives the list of requests."""

    def download(*arguments, **options):
        requests.append(arguments)
        raise ConnectionError("No route to host")

    requests = []
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments, **options: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(catalogue, "_built", catalogue.cache(catalogue._built.__wrapped__))
    return requests


def test_without_the_hub_blazepose_finds_people_and_says_so_once(no_hub, capsys):
    assert [len(default_detector().detect(data.astronaut())) for _ in range(2)] == [1, 1]
    said = capsys.readouterr().err
    assert len(no_hub) == 1 and said.count("No route to host") == 1 and "--finder blazepose" in said


@pytest.mark.parametrize("load", [lambda: load_finder("detr"), lambda: catalogue.load_detector("vitpose")])
def test_without_the_hub_a_network_that_was_asked_for_is_an_error(no_hub, load):
    with pytest.raises(InputError, match="could not be downloaded from the Hugging Face hub: No route to host"):
        load()


def test_boxes_and_blazeposes_finder_need_neither_the_hub_nor_transformers(no_hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert default_detector().detect(data.astronaut(), np.array([[20, 15, 365, 512]]))[0].confidence == 1
    without_detr = WithFinder(default_detector(), finder="blazepose")
    assert without_detr.detect(data.astronaut()) and Tracker(without_detr).step(data.astronaut(), 0)
    assert not no_hub


def test_a_cached_network_is_loaded_without_the_hub_or_a_word(monkeypatch, capfd):
    load_finder("detr")
    capfd.readouterr()
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", None)
    random_state = torch.get_rng_state()
    DETR()
    assert capfd.readouterr() == ("", "") and torch.equal(torch.get_rng_state(), random_state)
