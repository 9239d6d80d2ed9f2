"""No run is scored on a clip that it trained on."""

import json
import shutil
from pathlib import Path

import pytest
from mocap_fixtures import asf_and_amc, bvh, random_motion, write_takes

from diffpose.config import configure
from diffpose.data.catalogue import Data
from diffpose.data.mocap.clips import cmu_clips
from diffpose.data.mocap.datasets import Mocap, split_collection
from diffpose.data.mocap.motion import read_motion
from diffpose.evaluation import Scoring, evaluate
from diffpose.support.errors import InputError
from diffpose.training.loop import train

# What release 0.1.0 recorded and cached when it trained on takes 0 to 11, and the clips that it held out.
OLD = Path(__file__).parent / "fixtures/mocap-v1"
OLD_RECORD = json.loads((OLD / "config.json").read_text())["data"]
OLD_VAL, OLD_TEST = {"take0.bvh", "take5.bvh"}, {"take9.bvh", "take4.bvh"}


def clips(dataset, split):
    return set(dataset.record()["clips"][split])


def scored(folder, *records, split="test"):
    return set(Data("mocap", folder).open().held_out_from(list(records)).split(split).table["clip"])


@pytest.fixture
def takes(home):
    return write_takes(home / "data/takes", range(12))


@pytest.mark.parametrize("count", [3, 12])
def test_a_clip_keeps_its_split_when_files_are_added(tmp_path, count):
    takes = write_takes(tmp_path / "takes", range(count))
    before = Data("mocap", takes).open()
    for seed in range(count, 42, 3):
        after = Data("mocap", write_takes(takes, range(seed, seed + 3))).open()
        assert all(clips(before, split) <= clips(after, split) for split in ("train", "val", "test"))
        before = after


def test_renamed_copied_and_converted_clips_share_a_split(takes):
    (copies := takes / "copies").mkdir()
    for seed in range(12):
        asf, amc = asf_and_amc(random_motion(seed))
        (copies / "rig.asf").write_text(asf)
        (copies / f"{seed}.amc").write_text(amc)
        (copies / f"{seed}.bvh").write_text(bvh(random_motion(seed), "XYZ", scale=2.54, z_up=True), newline="\r\n")
    split_of = Data("mocap", takes).open().split_of
    for seed in range(12):
        assert split_of[f"take{seed}.bvh"] == split_of[f"copies/{seed}.amc"] == split_of[f"copies/{seed}.bvh"]


def test_copies_of_two_clips_are_too_few(tmp_path):
    folder = write_takes(tmp_path / "two", range(2))
    shutil.copy(folder / "take0.bvh", folder / "copy.bvh")
    with pytest.raises(InputError, match="need a different clip each"):
        Data("mocap", folder).open()


def test_trimmed_training_clips_are_known_by_name(takes):
    first = Data("mocap", takes).open()
    for name in clips(first, "train"):
        text = (takes / name).read_text()
        (takes / name).write_text(text.replace("Frames: 3", "Frames: 2").rsplit("\n", 1)[0])
    now = Data("mocap", takes).open()
    assert (clips(now, "val") | clips(now, "test")) & clips(first, "train")
    assert all(scored(takes, first.record(), split=split) == clips(first, split) for split in ("val", "test"))


def test_a_folder_of_training_clips_cannot_be_scored(takes):
    first = Data("mocap", takes).open()
    for name in clips(first, "val") | clips(first, "test"):
        (takes / name).unlink()
    with pytest.raises(InputError, match="No test clip is left"):
        scored(takes, first.record())


def test_an_old_run_is_scored_as_before_on_its_unchanged_folder_wherever_that_lies(takes, tmp_path):
    moved = takes.rename(tmp_path / "moved")
    assert Data("mocap", moved).open().held_out_from([OLD_RECORD]).fingerprint == OLD_RECORD["fingerprint"]
    assert scored(moved, OLD_RECORD) == OLD_TEST and scored(moved, OLD_RECORD, split="val") == OLD_VAL


def test_an_old_run_is_scored_on_a_changed_folder_only_if_its_clips_can_be_recovered(takes, home):
    write_takes(takes, range(12, 40))
    for seed in range(12):
        (takes / f"take{seed}.bvh").rename(takes / f"old-take{seed}.bvh")
    with pytest.raises(InputError, match="0.1.0, which did not record its training clips. data/takes no longer"):
        scored(takes, OLD_RECORD)

    shutil.copy(next(OLD.glob("motion-v2-*.npz")), home / "data/cache")
    tested = scored(takes, OLD_RECORD)
    assert {name.removeprefix("old-") for name in tested if name.startswith("old-")} == OLD_TEST
    assert len(tested) > len(OLD_TEST)


def test_a_run_that_started_from_another_is_scored_on_the_clips_of_neither(takes, tmp_path):
    later = Data("mocap", write_takes(tmp_path / "larger", range(40))).open()
    first, *others = sorted(clips(later, "test"))
    earlier = Mocap(later.motion, later.split_of | {first: "train"})
    assert scored(tmp_path / "larger", later.record(), earlier.record()) == set(others)
    assert scored(tmp_path / "larger", later.record(), OLD_RECORD) == clips(later, "test")  # found in its own folder


def test_evaluation_of_a_run_leaves_out_its_training_clips(takes):
    config = configure(steps=10, width=8, embedding_width=8, batch_size=16, calibrate=False)
    run = train(config, Data("mocap", takes), "cpu")
    held_out = run.record["data"]["clips"]["test"]
    for name in held_out:
        (takes / name).unlink()
    with pytest.raises(InputError, match="No test clip is left"):
        evaluate(run.folder, scoring=Scoring(n=2), device="cpu")


def test_the_benchmark_and_a_folder_of_its_clips_do_not_leak_into_each_other(shared):
    archive = shared / "mocap/cmu-asfamc.zip"
    benchmark = Data("cmu", archive).open()
    motion = read_motion(archive, only=list(cmu_clips().index))
    assert motion.clip_keys() == cmu_clips()["key"].to_dict()
    assert benchmark.held_out_from([benchmark.record()]) is benchmark

    folder = Mocap(motion, split_collection(motion, "cmu"))
    with pytest.raises(InputError, match="trained on .* of cmu's validation and test clips"):
        benchmark.held_out_from([folder.record()])
    tested = clips(folder.held_out_from([benchmark.record()]), "test")
    assert set(cmu_clips()["split"][list(tested)]) == {"val", "test"}
