"""Motion files, each read back by other code than that which wrote it."""

import json
import math
import struct
import subprocess
import sys
from dataclasses import replace

import c3d
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from diffpose.angles import ANGLES, joint_angles
from diffpose.data.mocap.bvh import read_bvh
from diffpose.geometry import from_bones, rotate, to_bones, turn
from diffpose.io.folders import kind_of
from diffpose.io.motion import MOTION_WRITERS
from diffpose.io.motion.armature import BONES, fit_armature
from diffpose.io.motion.example import example_track
from diffpose.io.motion.mot import coordinates
from diffpose.io.motion.rotations import euler_curves
from diffpose.io.motion.timeline import resample
from diffpose.skeleton import JOINTS
from diffpose.support.errors import InputError
from diffpose.world import world_axes, world_poses

pytestmark = pytest.mark.filterwarnings("ignore:No analog data")

SEEDS = st.integers(0, 2**31)
NODES = (  # where each of JOINTS is in the armature
    "Hips RightUpLeg RightLeg RightFoot LeftUpLeg LeftLeg LeftFoot Spine1 Neck Head HeadEnd "
    "LeftArm LeftForeArm LeftHand RightArm RightForeArm RightHand"
)


def walk(frames=20, rate=30):
    return example_track(torch.arange(frames, dtype=torch.float64) / rate)


def contortions(seed, frames=6):
    """One body whose bones point anywhere, seen by a tilted camera."""
    track = walk(frames)
    generator = torch.Generator().manual_seed(seed)
    bones = rotate(to_bones(track.poses), 2 * torch.randn(frames, 16, 3, generator=generator))
    return replace(track, poses=from_bones(bones), up=torch.tensor([0.36, -0.8, -0.48]))


def save(track, path):
    MOTION_WRITERS[path.suffix[1:].lower()](track, path, True)
    return path


def in_world(opensim):
    forward, up, right = np.moveaxis(opensim, -1, 0)
    return np.stack([-right, up, forward], -1)


def bvh_joints(path):
    hierarchy, motion = path.read_text().split("MOTION\n")
    columns = iter(np.loadtxt(motion.splitlines()[2:], ndmin=2).T)
    stack = [(np.zeros(3), Rotation.identity(), "")]
    placed = {}
    for keyword, *words in map(str.split, hierarchy.splitlines()):
        position, orientation, name = stack[-1]
        if keyword in ("ROOT", "JOINT", "End"):
            stack.append((position, orientation, f"{name}End" if keyword == "End" else words[0]))
        elif keyword == "OFFSET":
            stack[-1] = (position + orientation.apply(np.array(words, float)), orientation, name)
        elif keyword == "CHANNELS":
            values = np.stack([next(columns) for _ in words[1:]], -1)
            turned = Rotation.from_euler("".join(word[0] for word in words[-3:]), values[:, -3:], degrees=True)
            stack[-1] = (values[:, :3] if name == "Hips" else position, orientation * turned, name)
        elif keyword == "}":
            placed[name] = stack.pop()[0]
    return 1000 * np.stack([placed[name] for name in NODES.split()], 1)


def read_glb(path):
    """The JSON, and the array of each accessor."""
    content = path.read_bytes()
    (length,) = struct.unpack_from("<I", content, 12)
    document = json.loads(content[20 : 20 + length])
    arrays = []
    for accessor in document["accessors"]:
        view = document["bufferViews"][accessor["bufferView"]]
        data = content[28 + length + view["byteOffset"] :][: view["byteLength"]]
        dtype = {5126: "<f4", 5123: "<u2"}[accessor["componentType"]]
        arrays.append(np.frombuffer(data, dtype).reshape(accessor["count"], -1).copy())
    return document, arrays


def glb_nodes(document, arrays, animated=True):
    """Each node's position in metres, by name."""
    (animation,) = document["animations"]
    curves = {}
    for channel in animation["channels"] if animated else []:
        output = animation["samplers"][channel["sampler"]]["output"]
        curves[channel["target"]["node"], channel["target"]["path"]] = arrays[output]
    placed = {}

    def place(number, position, orientation):
        node = document["nodes"][number]
        position = position + orientation.apply(curves.get((number, "translation"), node["translation"]))
        orientation = orientation * Rotation.from_quat(curves.get((number, "rotation"), [0, 0, 0, 1]))
        placed[node["name"]] = position
        for child in node.get("children", []):
            place(child, position, orientation)

    place(document["scenes"][0]["nodes"][0], np.zeros(3), Rotation.identity())
    return placed


def glb_joints(path):
    placed = glb_nodes(*read_glb(path))
    return 1000 * np.stack([placed[name] for name in NODES.split()], 1)


def trc_joints(path):
    return 1000 * in_world(np.loadtxt(path, skiprows=5, ndmin=2)[:, 2:].reshape(-1, 17, 3))


def c3d_joints(path):
    with path.open("rb") as file:
        points = np.stack([points for _, points, _ in c3d.Reader(file).read_frames()])
    return in_world(np.where(points[..., 3:4] < 0, np.nan, points[..., :3]))


def read_mot(path):
    return pd.read_csv(path, sep="\t", skiprows=6)


READERS = {"bvh": bvh_joints, "glb": glb_joints, "trc": trc_joints, "c3d": c3d_joints}
TRACKS = {
    "walk": walk(),
    "one frame": walk(1),
    "two frames": walk(2),
    "contortions": contortions(0),
    "moving camera": replace(walk(), camera_moved=True, up=torch.full((3,), math.nan), floor=math.nan),
}


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("name", TRACKS)
def test_a_file_gives_the_joints_back(tmp_path, suffix, name):
    path = save(TRACKS[name], tmp_path / f"motion.{suffix}")
    np.testing.assert_allclose(READERS[suffix](path), world_poses(TRACKS[name]), atol=0.01)


def test_files_state_the_rate_and_the_time(tmp_path):
    track = example_track(2 + torch.arange(400, dtype=torch.float64) * 1001 / 30000)
    paths = {suffix: save(track, tmp_path / f"walk.{suffix}") for suffix in MOTION_WRITERS}
    step = float(paths["bvh"].read_text().split("Frame Time:")[1].split()[0])
    document, arrays = read_glb(paths["glb"])
    keys = arrays[document["animations"][0]["samplers"][0]["input"]][:, 0]
    with paths["c3d"].open("rb") as file:
        c3d_rate = c3d.Reader(file).point_rate
    trc_rate = float(paths["trc"].read_text().splitlines()[2].split()[0])
    assert [1 / step, c3d_rate, trc_rate] == pytest.approx([30000 / 1001] * 3)
    for times in (2 + keys, np.loadtxt(paths["trc"], skiprows=5)[:, 1], read_mot(paths["mot"])["time"]):
        np.testing.assert_allclose(times, track.times, atol=1e-5)


def test_our_own_reader_of_motion_capture_finds_the_limbs(tmp_path):
    track = walk(10, rate=15)
    directions = read_bvh(save(track, tmp_path / "walk.bvh")).directions
    thigh = JOINTS.index("left_knee") - 1
    cos = (directions[:, thigh] * directions[:, thigh + 1]).sum(-1)
    knee = joint_angles(track.poses)[:, ANGLES.index("left_knee")]
    np.testing.assert_allclose(cos, knee.deg2rad().cos(), atol=1e-4)


def test_the_skin_is_bound_to_the_rest_pose(tmp_path):
    document, arrays = read_glb(save(contortions(1), tmp_path / "walk.glb"))
    at_rest = glb_nodes(document, arrays, animated=False)
    (skin,) = document["skins"]
    places = np.array([at_rest[document["nodes"][node]["name"]] for node in skin["joints"]])
    np.testing.assert_allclose(arrays[skin["inverseBindMatrices"]][:, 12:15], -places, atol=1e-6)

    attributes = document["meshes"][0]["primitives"][0]["attributes"]
    from_own_bone = arrays[attributes["POSITION"]] - places[arrays[attributes["JOINTS_0"]][:, 0]]
    assert np.linalg.norm(from_own_bone, axis=-1).max() == pytest.approx(0.45, abs=1e-4)  # the longest bone
    assert at_rest["LeftFootEnd"][1] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("suffix", MOTION_WRITERS)
def test_no_motion_is_made_up_in_an_absence(tmp_path, capsys, suffix):
    times = torch.cat([torch.arange(10), torch.arange(35, 45)]).double() / 30
    path = save(example_track(times), tmp_path / f"walk.{suffix}")
    assert f"{path}: no motion for the 0.9 s" in capsys.readouterr().err
    if suffix == "mot":
        np.testing.assert_allclose(read_mot(path)["time"], times, atol=1e-6)
        return
    joints = READERS[suffix](path)
    np.testing.assert_allclose(joints[np.r_[:10, 35:45]], world_poses(example_track(times)), atol=0.01)
    expected = np.nan if suffix in ("trc", "c3d") else joints[9]
    np.testing.assert_allclose(joints[10:35], np.broadcast_to(expected, (25, 17, 3)), atol=0.01)


def test_a_slow_rate_is_no_absence(tmp_path, capsys):
    assert trc_joints(save(walk(4, rate=1), tmp_path / "walk.trc")).shape == (4, 17, 3)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("suffix", MOTION_WRITERS)
def test_a_file_is_replaced_only_when_asked(tmp_path, suffix):
    path = tmp_path / f"WALK.{suffix.upper()}"
    path.write_text("mine")
    with pytest.raises(InputError, match="exists"):
        MOTION_WRITERS[suffix](walk(), path, False)
    assert path.read_text() == "mine"
    MOTION_WRITERS[suffix](walk(), path, True)
    assert path.stat().st_size > 1000
    assert list(tmp_path.iterdir()) == [path]
    assert kind_of(path) is None  # so a folder of results has no new inputs


@pytest.mark.parametrize("suffix", MOTION_WRITERS)
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"times": torch.zeros(0), "poses": torch.zeros(0, 17, 3)}, "no frames"),
        ({"times": torch.zeros(20)}, "must rise"),
        ({"poses": torch.full((20, 17, 3), math.nan)}, "unknown"),
        ({"poses": torch.zeros(20, 17, 3)}, "no length"),
    ],
)
def test_what_is_no_motion_is_refused(tmp_path, suffix, changes, cause):
    with pytest.raises(InputError, match=f"walk.{suffix}: .*{cause}"):
        save(replace(walk(), **changes), tmp_path / f"walk.{suffix}")
    assert not list(tmp_path.iterdir())


def test_a_name_stays_text(tmp_path):
    odd = replace(walk(), source='clips/="é"\t\n<b>\udcff.mp4')
    document, _ = read_glb(save(odd, tmp_path / "walk.glb"))
    assert document["animations"][0]["name"] == '="é"\t\n<b>?'
    for suffix in ("bvh", "trc", "c3d", "mot"):
        plain = save(walk(), tmp_path / f"walk.{suffix}")
        assert save(odd, tmp_path / f"=é {suffix}.{suffix}").read_bytes() == plain.read_bytes()


def test_the_libraries_are_imported_on_use():
    program = "import sys, diffpose.io.motion; print({'pybvh', 'pygltflib', 'c3d', 'scipy.spatial'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_the_mot_file_has_the_tracks_angles(tmp_path):
    track = contortions(2)
    table = read_mot(save(track, tmp_path / "walk.mot"))
    angles = pd.DataFrame(joint_angles(track.poses).numpy(), columns=ANGLES)
    np.testing.assert_allclose(table["knee_angle_l"], angles["left_knee"], atol=1e-4)
    np.testing.assert_allclose(table["elbow_flex_r"], angles["right_elbow"], atol=1e-4)
    np.testing.assert_allclose(table["hip_flexion_r"], angles["right_hip"], atol=1e-4)
    np.testing.assert_allclose(table["hip_adduction_l"], -angles["left_hip_abduction"], atol=1e-4)


@pytest.mark.parametrize(("side", "inward"), [("left", -1), ("right", 1)])
def test_adduction_and_internal_rotation_are_positive(side, inward):
    """The person faces the camera, so their left is its +x."""
    track = walk(1)
    bones = to_bones(track.poses)
    tilt = Rotation.from_rotvec([0, 0, -inward * 20], degrees=True)
    twist = Rotation.from_rotvec([0, -inward * 30, 0], degrees=True)
    for joint, bent in {"knee": (0, 0, 1), "elbow": (0, 0, -1)}.items():
        upper = JOINTS.index(f"{side}_{joint}") - 1
        bones[0, upper : upper + 2] = 400 * torch.from_numpy((tilt * twist).apply([(0, 1, 0), bent]))
    found = coordinates(replace(track, poses=from_bones(bones)))
    values = [found[f"{name}_{side[0]}"][0] for name in ("hip_adduction", "arm_add", "hip_rotation", "arm_rot")]
    assert values == pytest.approx([20, 20, 30, 30], abs=0.01)


def test_a_forward_lean_is_a_negative_pelvic_tilt():
    track = walk(1)
    leaning = replace(track, poses=turn(track.poses, "x", torch.tensor(math.radians(25))))
    assert coordinates(leaning)["pelvis_tilt"] == pytest.approx([-25], abs=0.01)


@given(SEEDS)
def test_each_bone_aims_at_its_joint(seed):
    joints = world_poses(contortions(seed)).double().numpy()
    armature = fit_armature(joints, 30)
    for name, bone in BONES.items():
        if bone.end:
            true = joints[:, JOINTS.index(bone.end)] - joints[:, JOINTS.index(bone.start)]
            np.testing.assert_allclose(armature.orientations[name].apply(armature.vectors[name]), true, atol=0.01)


@given(SEEDS)
def test_noise_in_straight_limbs_twists_nothing(seed):
    bones = to_bones(walk(1).poses).repeat(30, 1, 1)
    for joint in ("left_knee", "left_ankle", "right_elbow", "right_wrist"):
        bones[:, JOINTS.index(joint) - 1] = torch.tensor([0.0, 400, 0])
    wobble = 0.03 * torch.randn(30, 16, 3, generator=torch.Generator().manual_seed(seed))
    track = replace(walk(30), poses=from_bones(rotate(bones, wobble)))
    armature = fit_armature(world_poses(track).double().numpy(), 30)
    for name in ("LeftUpLeg", "RightArm"):
        orientations = armature.orientations[name]
        assert np.degrees((orientations[1:] * orientations[:-1].inv()).magnitude()).max() < 25


def test_a_t_pose_turns_no_bone():
    joints = world_poses(walk(1)).double().numpy()
    rest = fit_armature(joints, 30)
    for name, bone in BONES.items():
        if bone.end:
            joints[0, JOINTS.index(bone.end)] = joints[0, 0] + rest.rest_position(name) + rest.vectors[name]
    assert max(rotation.magnitude()[0] for rotation in fit_armature(joints, 30).orientations.values()) < 1e-4


def test_a_foot_lies_flat_only_near_the_floor():
    joints = world_poses(example_track(torch.tensor([0.5]))).double().numpy()
    shin = fit_armature(joints, 30).orientations["RightLeg"]
    for ankle_height, expected in {70: Rotation.identity(), 400: shin}.items():
        joints[..., 1] += ankle_height - joints[0, JOINTS.index("right_ankle"), 1]
        assert (fit_armature(joints, 30).orientations["RightFoot"] * expected.inv()).magnitude() < 1e-6


@given(SEEDS, st.sampled_from(["YZX", "ZXY"]))
def test_euler_curves_are_the_same_rotations_without_wraps(seed, order):
    rotations = Rotation.from_rotvec(np.random.default_rng(seed).normal(0.1, 0.1, (60, 3)).cumsum(0))
    curves = euler_curves(rotations, order)
    assert (Rotation.from_euler(order, curves) * rotations.inv()).magnitude().max() < 1e-6
    assert np.abs(np.diff(curves, axis=0)).max() < 0.75 * np.pi


@given(st.lists(st.floats(0.015, 0.04), min_size=1, max_size=30))
def test_a_varying_rate_keeps_the_motion(tmp_path_factory, steps):
    times = torch.tensor([0, *steps], dtype=torch.float64).cumsum(0)
    motion = resample(example_track(times), tmp_path_factory.getbasetemp())
    assert motion.seen.all()
    assert motion.times[-1] == pytest.approx(float(times[-1]), abs=0.1 / motion.rate)
    np.testing.assert_allclose(motion.joints, world_poses(example_track(torch.from_numpy(motion.times))), atol=20)


@given(SEEDS)
def test_the_world_is_the_same_from_any_camera(seed):
    track = walk()
    tilt = 2 * torch.randn(3, generator=torch.Generator().manual_seed(seed))
    turned = replace(track, **{name: rotate(getattr(track, name), tilt) for name in ("poses", "positions", "up")})
    np.testing.assert_allclose(world_poses(turned), world_poses(track), atol=0.05)
    assert torch.linalg.det(world_axes(turned)) == pytest.approx(1, abs=1e-5)


def test_someone_who_lies_on_their_side_is_left_lying():
    track = walk()
    lying = replace(track, poses=track.poses[..., [1, 0, 2]] * torch.tensor([-1, 1, 1]), camera_moved=True)
    assert world_axes(lying)[1].tolist() == [0, -1, 0]
    assert torch.linalg.det(world_axes(lying)) == pytest.approx(1, abs=1e-5)
