"""One made-up rig, written as ASF/AMC and as BVH in the ways that exporters do."""

import numpy as np
from scipy.spatial.transform import Rotation

# name: (parent, vector from its start to its end), with y up and the face towards +z
BONES = {"lowerback": ("root", (0, 4, 0)), "thorax": ("lowerback", (0, 4, 0)), "neck": ("thorax", (0, 2, 0))}
BONES["head"] = ("neck", (0, 2, 0))
for side, x in [("l", 1), ("r", -1)]:
    leg = {"hipjoint": (2 * x, 0, 0), "femur": (0, -8, 0), "tibia": (0, -8, 0), "foot": (0, 0, 2)}
    arm = {"clavicle": (3 * x, 0, 0), "humerus": (5 * x, 0, 0), "radius": (4 * x, 0, 0), "hand": (x, 0, 0)}
    for parent, limb in [("root", leg), ("thorax", arm)]:
        for name, vector in limb.items():
            BONES[side + name], parent = (parent, vector), side + name
NAMES = ["root", *BONES]


def random_motion(seed, frames=3):
    """Each bone's rotations relative to its parent."""
    random = np.random.default_rng(seed)
    return {name: Rotation.from_rotvec(random.normal(0, 0.3, (frames, 3))) for name in NAMES}


def _numbers(values):
    return " ".join(f"{value:.9g}" for value in values)


def asf_and_amc(motion, degrees=True, axis=(10, -20, 30)):
    frame = Rotation.from_euler("xyz", axis, degrees=True)
    angles = _numbers(axis if degrees else np.radians(axis))
    asf = f":units\n length 0.45\n angle {'deg' if degrees else 'rad'}\n"
    asf += f":root\n order TX TY TZ RX RY RZ\n axis XYZ\n position 0 0 0\n orientation {angles}\n:bonedata\n"
    for name, (_, vector) in BONES.items():
        length = np.linalg.norm(vector)
        asf += f" begin\n name {name}\n direction {_numbers(vector / length)}\n length {length}\n"
        asf += f" axis {angles} XYZ\n dof rx ry rz\n end\n"
    children = {parent: [name for name in BONES if BONES[name][0] == parent] for parent in NAMES}
    asf += ":hierarchy\n begin\n" + "".join(f" {p} {' '.join(c)}\n" for p, c in children.items() if c) + " end\n"

    amc = ":FULLY-SPECIFIED\n" + (":DEGREES\n" if degrees else ":RADIANS\n")
    local = {name: (frame.inv() * turns * frame).as_euler("xyz", degrees) for name, turns in motion.items()}
    for index in range(len(local["root"])):
        amc += f"{8 * index + 1}\n"
        amc += "".join(f"{name} {'1e-014 2 3 ' * (name == 'root')}{_numbers(local[name][index])}\n" for name in NAMES)
    return asf, amc


def _along_x(name):
    """The turn that lays x along a bone, as rigs from Maya and game engines have it."""
    if name not in BONES:
        return Rotation.identity()
    along = np.sign(BONES[name][1])
    second = np.roll(along, 1)
    return Rotation.from_matrix(np.stack([along, second, np.cross(along, second)], axis=1))


def bvh(motion, order="ZXY", scale=1, z_up=False, positions=None, rename=str, path=0, along_x=False):
    """`positions` gives every joint such channels: "whole" offsets, their "change", or whole with "no OFFSET".

    The root follows `path`. With `along_x`, every bone rests along x, and the rest pose is no pose.
    """
    world = Rotation.from_euler("x", 90 * z_up, degrees=True)
    columns = []

    def node(name, offset, parent_axes):
        axes = _along_x(name) if along_x else world.inv()
        moving = bool(positions) or name == "root"
        channels = [f"{axis}position" for axis in "XYZ" * moving] + [f"{axis}rotation" for axis in order]
        angles = (parent_axes.inv() * motion[name] * axes).as_euler(order, degrees=True)
        if moving:
            travel = path if name == "root" else 0
            columns.append(np.tile(offset * (positions != "change"), (len(angles), 1)) + travel)
        columns.append(angles)
        end = axes.inv().apply(BONES[name][1]) * scale if name in BONES else np.zeros(3)
        at_rest = offset * (positions != "no OFFSET")
        inside = "".join(node(child, end, axes) for child in BONES if BONES[child][0] == name)
        return (
            f"{'ROOT' if name == 'root' else 'JOINT'} {rename(name)}\n{{\nOFFSET {_numbers(at_rest)}\n"
            f"CHANNELS {len(channels)} {' '.join(channels)}\n{inside or f'End Site {{ OFFSET {_numbers(end)} }}'}\n}}\n"
        )

    hierarchy = node("root", np.zeros(3), world.inv())
    rows = np.hstack(columns)
    return f"HIERARCHY\n{hierarchy}MOTION\nFrames: {len(rows)}\nFrame Time: 0.066667\n" + "\n".join(map(_numbers, rows))


def write_takes(folder, seeds):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        (folder / f"take{seed}.bvh").write_text(bvh(random_motion(seed)))
    return folder
