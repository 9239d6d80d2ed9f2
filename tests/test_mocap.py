"""Reading motion capture as people have it."""

import re
import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from threading import Thread

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mocap_fixtures import NAMES, asf_and_amc, bvh, random_motion, write_takes
from scipy.spatial.transform import Rotation

from diffpose.data.catalogue import Data
from diffpose.data.mocap import motion as mocap
from diffpose.data.mocap.asf import read_amc
from diffpose.data.mocap.bvh import read_bvh
from diffpose.data.mocap.clips import extra_clips
from diffpose.support.errors import InputError

reuses_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
POSITIONS = st.sampled_from([None, "whole", "change", "no OFFSET"])
SAVED = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "blank lines and spaces": lambda text: text.replace("\n", "  \n\n").encode(),
    "capitals": lambda text: text.upper().encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "latin-1 comment": lambda text: f"# Universität Bonn\n{text}".encode("latin-1"),
}


def from_amc(folder, asf, amc, saved=str.encode):
    (folder / "01.asf").write_bytes(saved(asf))
    (folder / "01_01.amc").write_bytes(saved(amc))
    return read_amc(folder / "01_01.amc", folder / "01.asf").directions


def from_bvh(folder, text, saved=str.encode):
    (folder / "take.bvh").write_bytes(saved(text))
    return read_bvh(folder / "take.bvh").directions


def test_a_raised_knee_points_at_the_camera(tmp_path):
    motion = dict.fromkeys(NAMES, Rotation.identity(1)) | {"lfemur": Rotation.from_euler("x", [[-90]], degrees=True)}
    directions = from_amc(tmp_path, *asf_and_amc(motion))[0]
    expected = {3: [1, 0, 0], 4: [0, 0, -1], 1: [0, 1, 0], 6: [0, -1, 0], 11: [1, 0, 0]}  # hip, thighs, spine, arm
    np.testing.assert_allclose(directions[list(expected)], list(expected.values()), atol=1e-5)
    assert directions[8, 2] < -0.4  # the nose is in front


@reuses_folder
@given(st.integers(0, 999), st.permutations("XYZ"), st.sampled_from([0.01, 1, 25.4]), POSITIONS, *[st.booleans()] * 2)
def test_formats_units_orders_and_up_axes_give_one_pose(tmp_path, seed, order, scale, positions, z_up, degrees):
    motion = random_motion(seed)
    folders = {up: tmp_path / f"{up}-up" for up in "yz"}  # one random wobble in a hundred is ambiguous without a name
    for folder in folders.values():
        folder.mkdir(exist_ok=True)
    other = from_bvh(folders["z" if z_up else "y"], bvh(motion, "".join(order), scale, z_up, positions))
    np.testing.assert_allclose(other, from_amc(folders["y"], *asf_and_amc(motion, degrees)), atol=1e-5)


@pytest.mark.parametrize("saved", SAVED)
def test_files_as_people_save_them(tmp_path, saved):
    motion = random_motion(0)
    clean = from_amc(tmp_path, *asf_and_amc(motion))
    np.testing.assert_allclose(from_amc(tmp_path, *asf_and_amc(motion), SAVED[saved]), clean)
    np.testing.assert_allclose(from_bvh(tmp_path, bvh(motion), SAVED[saved]), clean, atol=1e-5)


@pytest.mark.parametrize("pattern", ["{Side}{part}", "{part}.{S}", "{S} {part}"])
@pytest.mark.parametrize("prefix", ["", "mixamorig:", "mixamorig_", "Bip001 ", "CC_Base_", "Zoë_"])
def test_rig_names(tmp_path, prefix, pattern):
    parts = {
        "femur": "Thigh",
        "tibia": "Calf",
        "foot": "Foot",
        "humerus": "UpperArm",
        "radius": "ForeArm",
        "hand": "Hand",
    }

    def rename(name):
        side = {"l": "Left", "r": "Right"}.get(name[0], "")
        return prefix + (pattern.format(Side=side, S=side[0], part=parts[name[1:]]) if name[1:] in parts else name)

    motion = random_motion(0)
    np.testing.assert_allclose(from_bvh(tmp_path, bvh(motion, rename=rename)), from_bvh(tmp_path, bvh(motion)))


def test_the_hand_of_a_rig_with_elbows_is_not_its_wrist(tmp_path):
    text = bvh(random_motion(0))
    smpl = text.replace("radius", "Elbow").replace("hand", "Wrist")
    smpl = re.sub(r"(JOINT (.)Wrist.*?)End Site \{", r"\1JOINT \2Hand { CHANNELS 0\n", smpl, flags=re.S)
    np.testing.assert_array_equal(from_bvh(tmp_path, smpl), from_bvh(tmp_path, text))


def test_blenders_root_above_several_bones(tmp_path):
    text = bvh(random_motion(0), z_up=True, positions="whole")
    wrapped = text.replace("ROOT", "ROOT __0\n{\nOFFSET 0.0 0.0 0.0\nCHANNELS 0\nJOINT").replace("MOTION", "}\nMOTION")
    np.testing.assert_array_equal(from_bvh(tmp_path, wrapped), from_bvh(tmp_path, text))


def test_a_joint_follows_its_position_channels(tmp_path):
    text = bvh(dict.fromkeys(NAMES, Rotation.identity(2)), positions="whole")
    start, last = text.rsplit("\n", 1)
    directions = from_bvh(tmp_path, f"{start}\n{last.replace('0 -8 0', '0 0 8', 1)}")
    np.testing.assert_allclose(directions[:, 4], [[0, 1, 0], [0, 0, -1]], atol=1e-6)  # the left thigh


@pytest.mark.parametrize(
    "file, old, new, cause",
    [
        ("01.asf", r" lradius lhand\n.*", "", "leaves out lhand"),
        ("01_01.amc", r"\S+\n\Z", "-1.#IND\n", "-1.#ind"),
        ("01_01.amc", r"\.(?=\d)", ",", "could not convert string '.*,"),
        ("take.bvh", r"\S+\Z", "-1.#IND", "-1.#IND"),
        ("take.bvh", "Xrotation", "Xrot", "'XROT' is no kind of channel"),
        ("take.bvh", "0.066667", "0", "Frame Time must be above 0"),
        ("take.bvh", "Frames: 3.*", "Frames: 0\nFrame Time: 0.1\n", "must be above 0, not 0"),
        ("take.bvh", r"0.066667\n0 ", "0.066667\nnan ", "position is not a finite number"),
        ("take.bvh", "3 Zrotation", "2", "declares 46 channels, but its frames have 66"),
        ("01_01.amc", ":DEGREES", ":SAMPLES-PER-SECOND 0", "must be above 0, not 0"),
    ],
)
def test_a_faulty_file_is_refused_with_its_name_and_the_cause(tmp_path, file, old, new, cause):
    texts = dict(zip(["01.asf", "01_01.amc", "take.bvh"], [*asf_and_amc(random_motion(0)), bvh(random_motion(0))]))
    texts[file] = re.sub(old, new, texts[file], flags=re.S)
    with pytest.raises(InputError, match=f"{file}: .*{cause}"):
        from_amc(tmp_path, texts["01.asf"], texts["01_01.amc"])
        from_bvh(tmp_path, texts["take.bvh"])


def test_utf_16_is_refused_with_a_hint(tmp_path):
    saved = partial(str.encode, encoding="utf-16")
    with pytest.raises(InputError, match="01.asf: .*not UTF-8"):
        from_amc(tmp_path, *asf_and_amc(random_motion(0)), saved)
    with pytest.raises(InputError, match="take.bvh: .*not UTF-8"):
        from_bvh(tmp_path, bvh(random_motion(0)), saved)


THIGHS, SPINE = [1, 4], 6
DOWN = 1  # our y


def posture(roll, frames=9):
    """The rest pose, turned by `roll` degrees about the axis that it faces along."""
    roll = np.broadcast_to(roll, frames)[:, None]
    return dict.fromkeys(NAMES, Rotation.identity(frames)) | {"root": Rotation.from_euler("z", roll, degrees=True)}


def in_world(turn, motion, path, **options):
    """A rig that rests along y, in a world whose up axis is y turned by `turn`."""
    return bvh(motion | {"root": turn * motion["root"]}, "ZYX", path=turn.apply(path), **options)


WORLDS = {"y": Rotation.identity(), "z": Rotation.from_euler("x", 90, degrees=True)}
CARTWHEEL = np.array([0, 0, 0, 60, 120, 180, 240, 300, 360])
CARTWHEEL_HEIGHTS = [17, 17, 17, 11, 15, 11, 15, 11, 17]  # a foot, a hand or the head is just above the floor
CLIPS = {  # the roll, and the root's path with y up
    "standing": (0, [30, 17, 40]),
    "walking on a stage": (0, np.linspace([30, 50, 40], [30, 50, 140], 9)),
    "lying": (80, [30, 13, 40]),
    "cartwheel": (CARTWHEEL, np.column_stack([np.linspace(30, -60, 9), CARTWHEEL_HEIGHTS, np.full(9, 40)])),
}


@pytest.mark.parametrize("clip, world", [case for case in product(CLIPS, WORLDS) if case != ("lying", "z")])
def test_up_comes_from_the_motion(tmp_path, clip, world):
    roll, path = CLIPS[clip]
    directions = from_bvh(tmp_path, in_world(WORLDS[world], posture(roll), path))
    np.testing.assert_allclose(-directions[:, SPINE, DOWN], np.cos(np.radians(roll)), atol=1e-5)


def test_lying_on_a_floor_that_the_rest_pose_contradicts_is_refused(tmp_path):
    roll, path = CLIPS["lying"]
    with pytest.raises(InputError, match="along y it rests; along z it touches the floor"):
        from_bvh(tmp_path, in_world(WORLDS["z"], posture(roll), path))


@pytest.mark.filterwarnings("ignore:Gimbal lock")
def test_climbing_is_not_taken_for_walking_along_the_ladder(tmp_path):
    ladder = [[30, height, 40] for height in (17, 17, 30, 45, 60, 75, 90, 105, 120)]
    for along_x in (False, True):
        directions = from_bvh(tmp_path, bvh(posture(0), path=ladder, along_x=along_x))
        np.testing.assert_allclose(directions[:, THIGHS, DOWN], 1, atol=1e-5)


def test_a_mixed_folder_is_judged_clip_by_clip_and_every_doubt_is_named(tmp_path):
    folder = write_takes(tmp_path / "mixed", range(6))
    alone = mocap.read_motion(folder).directions
    (folder / "z.bvh").write_text(in_world(WORLDS["z"], posture(0), [30, 17, 40]))
    mixed = mocap.read_motion(folder).directions
    np.testing.assert_array_equal(mixed[: len(alone)], alone)
    np.testing.assert_allclose(mixed[len(alone) :, SPINE, DOWN], -1, atol=1e-5)

    for name in ("a", "b"):
        (folder / f"{name}.bvh").write_text(in_world(WORLDS["z"], posture(0), [0, 0, 0]))
    for _ in range(2):  # no cache hides it
        with pytest.raises(InputError, match="2 of 9 clips.*\n.*a.bvh.*which way is up.*z-up.*\n.*b.bvh"):
            mocap.read_motion(folder)
    (folder / "a.bvh").rename(folder / "a_Z-up.bvh")
    (folder / "b.bvh").rename(folder / "b.y-up.bvh")
    motion = mocap.read_motion(folder)
    for clip, spine in [("a_Z-up.bvh", -1), ("b.y-up.bvh", 0)]:
        directions = motion.where(motion.table["clip"] == clip).directions
        np.testing.assert_allclose(directions[:, SPINE, DOWN], spine, atol=1e-5)


@reuses_folder
@given(st.integers(0, 999), st.booleans())
def test_a_rig_whose_bones_rest_along_x_gives_the_same_poses(tmp_path, seed, z_up):
    motion = {name: turns**0.5 for name, turns in random_motion(seed, 9).items()}
    path = np.linspace([30, 17, 40], [30, 17, 140], 9)
    usual = from_bvh(tmp_path, bvh(motion, path=path))
    other = from_bvh(tmp_path, bvh(motion, z_up=z_up, path=WORLDS["yz"[z_up]].apply(path), along_x=True))
    np.testing.assert_allclose(other[..., DOWN], usual[..., DOWN], atol=0.02)
    np.testing.assert_allclose(other @ other.swapaxes(1, 2), usual @ usual.swapaxes(1, 2), atol=0.03)


LIMBS = ("femur", "tibia", "foot", "humerus", "radius", "hand")
RIGS = {  # a pattern for sides, names for LIMBS, and other names
    "makehuman": ("{part}.{S}", "upperleg01 lowerleg01 foot upperarm01 lowerarm01 wrist", {}),
    "makehuman 1.0": ("{part}_{S}", "UpLeg LoLeg Foot UpArm LoArm Hand", {"lhipjoint": "__UpLeg_L"}),
    "video2bvh": ("{Side}{part}", "UpLeg Leg Foot Arm ForeArm Hand", {"neck": "Neck", "head": "Neck1"}),
}


@pytest.mark.parametrize("rig", RIGS)
def test_the_names_of_makehuman_and_video2bvh(tmp_path, rig):
    pattern, parts, names = RIGS[rig]
    for side in ("Left", "Right"):
        for ours, part in zip(LIMBS, parts.split()):
            names = names | {side[0].lower() + ours: pattern.format(Side=side, S=side[0], part=part)}
    motion = random_motion(0)
    renamed = bvh(motion, rename=lambda name: names.get(name, name))
    np.testing.assert_array_equal(from_bvh(tmp_path, renamed), from_bvh(tmp_path, bvh(motion)))


def test_times_are_true_seconds(tmp_path):
    asf, amc = asf_and_amc(random_motion(0))
    (tmp_path / "any.asf").write_text(asf)
    (tmp_path / "02_01.amc").write_text(amc)
    (tmp_path / "79_01.amc").write_text(amc)
    (tmp_path / "79_02.amc").write_text(f":SAMPLES-PER-SECOND 100\n{amc}")
    for name, seconds in [("02_02", ".0083333"), ("79_03", ".0083333"), ("79_04", ".0166667"), ("pal", "0.04")]:
        (tmp_path / f"{name}.bvh").write_text(bvh(random_motion(0, 9)).replace("0.066667", seconds))
    motion = mocap.read_motion(tmp_path)
    steps = [motion.where(motion.table["clip"] == clip).times[1] for clip in motion.table["clip"].unique()]
    assert steps == pytest.approx([8 / 120, 8 / 120, 8 / 60, 8 / 100, 8 / 60, 4 / 60, 2 / 25], rel=1e-4)


@reuses_folder
@given(st.floats(0, 0.98))
def test_a_cut_file_is_refused_by_name_or_gives_its_whole_frames(tmp_path, share):
    motion = random_motion(0)
    (asf, amc), text = asf_and_amc(motion), bvh(motion)
    with pytest.raises(InputError, match="take.bvh"):
        from_bvh(tmp_path, text[: int(share * len(text))])
    try:
        kept = from_amc(tmp_path, asf, amc[: int(share * len(amc))])
    except InputError as error:
        assert "01_01.amc" in str(error)
    else:
        np.testing.assert_allclose(kept, from_amc(tmp_path, asf, amc)[: len(kept)], atol=1e-6)


def test_a_full_download_gives_the_thinned_frames(tmp_path):
    asf, amc = asf_and_amc(random_motion(0, 17))
    every = from_amc(tmp_path, asf, amc)
    for index in range(17):
        amc = amc.replace(f"\n{8 * index + 1}\n", f"\n{index + 1}\n")
    np.testing.assert_array_equal(from_amc(tmp_path, asf, amc), every[::8])


@pytest.fixture
def collection(tmp_path):
    folder = tmp_path / "site/subjects/01"
    folder.mkdir(parents=True)
    from_amc(folder, *asf_and_amc(random_motion(0)))
    for seed in (1, 2, 3):
        (folder / f"Take {seed}.BVH").write_text(bvh(random_motion(seed)))
    (folder / "._Take 1.BVH").write_bytes(b"\0\5macOS leaves these")
    return tmp_path / "site"


def test_a_folder_and_its_zip_are_one_data_set(collection, monkeypatch):
    archive = shutil.make_archive(collection, "zip", collection)
    folder, zipped = Data("mocap", collection).open(), Data("mocap", archive).open()
    assert folder.fingerprint == zipped.fingerprint and len(folder.library) == 6
    with pytest.raises(InputError, match="site.zip: lacks 331 of the benchmark's clips"):
        Data("cmu", archive).open()
    monkeypatch.setattr(mocap, "MAX_ARCHIVE_BYTES", 100)
    with pytest.raises(InputError, match="site.zip.*unpacks to over"):
        mocap.parse_motion(collection.with_suffix(".zip"))


def test_downloads_resume_and_keep_no_error_page(collection):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=collection)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        site, second = f"http://127.0.0.1:{server.server_port}", collection / "subjects/01/01_02.amc"
        with pytest.raises(InputError, match="01_02.amc.*404"):
            mocap.download_cmu(["01_01", "01_02"], site)
        second.write_text("<html>Please sign in</html>")
        with pytest.raises(InputError, match="something other than motion capture"):
            mocap.download_cmu(["01_01", "01_02"], site)
        second.with_name("01_01.amc").replace(second)  # what has arrived is not asked for again
        folder = mocap.download_cmu(["01_01", "01_02"], site)
        server.shutdown()
    assert mocap.read_motion(folder).table["clip"].nunique() == 2


def test_the_extra_clips_of_two_real_rigs(shared):
    motion = mocap.read_motion(shared / "mocap/cmu-extra-bvh.zip")
    assert len(motion.table) == 18_763 and motion.table["clip"].nunique() == 97
    assert set(motion.clip_keys().values()) == set(extra_clips().index)
    seconds = motion.table.assign(time=motion.times).groupby("clip")["time"].max()
    assert seconds.filter(regex="salsa_01|01_01").tolist() == pytest.approx([37.4, 22.9], abs=0.1)  # as in AMASS
    assert motion.directions[:, 7, 1].median() < -0.9 < 0.8 < motion.directions[:, 2, 1].median()  # they stand
