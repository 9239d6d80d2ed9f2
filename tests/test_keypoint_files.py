"""Other programs' keypoint files, as those programs write them."""

import json

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from diffpose.geometry import project, standing_pose, with_face
from diffpose.io.keypoints.options import KeypointOptions
from diffpose.io.keypoints.reading import read_keypoints
from diffpose.prediction.keypoint_files import lift_files
from diffpose.skeleton import COCO, JOINTS, LAYOUTS, UNION, indices
from diffpose.support.errors import InputError

PIXELS = (800 * project(with_face(standing_pose()), torch.tensor([0, 0, 4000.0])) + 240).double().numpy()
reuses_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def pairs(names=COCO, scale=1):
    return (PIXELS[indices(names, UNION)] / scale).tolist()


def flat(names=COCO, third=0.9, scale=1):
    return [value for point in pairs(names, scale) for value in (*point, third)]


def landmarks(scale=1):
    return [{"x": x, "y": y, "z": -0.3, "visibility": 0.9} for x, y in pairs(LAYOUTS["mediapipe33"], scale)]


def read_all(*paths, **options):
    return list(read_keypoints(paths, KeypointOptions(**options)))


def labels(found):
    return [(picture.frame, picture.identities) for picture in found]


def annotations(*people):
    return {
        "images": [{"id": 7, "file_name": "a.jpg", "width": 640, "height": 480}],
        "categories": [{"id": 1, "keypoints": list(COCO)}],
        "annotations": [{"image_id": 7, "keypoints": person} for person in people],
    }


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="utf-8", **options):
        (tmp_path / "people.json").write_text(json.dumps(content), encoding)
        return read_all(tmp_path / "people.json", **options)

    return read


def assert_right(found, joints=("left_wrist", "right_knee", "nose")):
    (image,) = found
    assert np.allclose(image.points[0, indices(joints, UNION)], PIXELS[indices(joints, UNION)])


INSTANCE = {"keypoints": pairs(), "keypoint_scores": [0.9] * 17, "bbox": [[0, 0, 9, 9]]}
MMPOSE_H36M = [{"pelvis": "root", "nose": "neck_base"}.get(name, name.replace("ankle", "foot")) for name in JOINTS]
X, Y = zip(*pairs())
ULTRALYTICS = {"name": "person", "class": 0, "keypoints": {"x": X, "y": Y, "visible": [0.9] * 17}}
NAMED = [{"x": x, "y": y, "score": 0.9, "name": name} for name, x, y in zip(COCO, X, Y)]
POSENET = [{"position": {"x": x, "y": y}, "part": name.title().replace("_", "")} for name, x, y in zip(COCO, X, Y)]
FILES = {
    "openpose 25b": {"people": [{"pose_keypoints_2d": flat(LAYOUTS["body25b"])}]},
    "unnamed h36m": [{"keypoints": flat(JOINTS)}],
    "ultralytics": [ULTRALYTICS],
    "ultralytics without scores": [{"keypoints": {"x": X, "y": Y}}],
    "mediapipe tasks": {"landmarks": [landmarks()], "worldLandmarks": [landmarks(1000)]},
    "mediapipe solutions": {"poseLandmarks": landmarks()},
    "mediapipe protobuf": {"landmark": landmarks()},
    "mediapipe list": landmarks(),
    "mediapipe without visibility": [point | {"visibility": 0} for point in landmarks()],
    "mediapipe depth": [{"keypoints": [[*xy, z / 50 - 0.5] for z, xy in enumerate(pairs(LAYOUTS["mediapipe33"]))]}],
    "tensorflow.js": [{"score": 0.9, "keypoints": NAMED}],
    "tensorflow.js filtered": [{"keypoints": NAMED[:1] + NAMED[5:]}, {"keypoints": NAMED}],
    "posenet": {"score": 0.9, "keypoints": POSENET[::-1]},
    "plain lists": pairs(),
    "coco annotations": annotations(flat(third=2)),
    "coco normalised": annotations(flat(third=2, scale=(640, 480))),
    "coco results": [{"image_id": 7, "category_id": 1, "keypoints": flat(third=1), "score": 0.9}],
    "coco results without flags": [{"image_id": 7, "category_id": 1, "keypoints": flat(third=0), "score": 0.9}],
    "openpose": {"version": 1.3, "people": [{"person_id": [-1], "pose_keypoints_2d": flat(LAYOUTS["body25"])}]},
    "openpose 18": {"version": 1.0, "people": [{"pose_keypoints": flat(LAYOUTS["openpose18"])}]},
    "alphapose": [{"image_id": "a.jpg", "keypoints": flat(LAYOUTS["halpe26"], 2.5), "score": 3, "idx": [0]}],
    "alphapose cmu": {"a.jpg": {"version": "0.3", "bodies": [{"joints": flat(LAYOUTS["openpose18"])}]}},
    "mmpose inferencer": [INSTANCE],
    "mmpose whole body": [{"keypoints": pairs(LAYOUTS["wholebody133"]), "keypoint_scores": [1] * 133}],
    "mmpose video": {"meta_info": {}, "instance_info": [{"frame_id": 1, "instances": [INSTANCE]}]},
    "mmpose h36m": {
        "meta_info": {"keypoint_id2name": dict(enumerate(MMPOSE_H36M))},
        "instance_info": [INSTANCE | {"keypoints": pairs(JOINTS)}],
    },
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_format_gives_the_same_joints(read, name, encoding):
    assert_right(read(FILES[name], encoding))


def test_openpose_18_has_its_documented_order():
    names = LAYOUTS["openpose18"]
    assert (names[8], names[11], names[14], names[17]) == ("right_hip", "left_hip", "right_eye", "left_ear")


@pytest.mark.parametrize("content", [[], {"people": []}, {"people": None}, annotations(), annotations(None)])
def test_no_people(read, content):
    assert read(content) == []


def test_nulls_are_unknown_joints(read):
    points = [None, [None, None], *pairs()[2:]]
    (image,) = read([{"keypoints": points, "keypoint_scores": [1, 1, None, *[1] * 14]}, None])
    assert image.scores[0, indices(COCO, UNION)].tolist() == [0] * 3 + [1] * 14
    assert np.isnan(image.points[0, indices(COCO[:3], UNION)]).all()


def test_a_visibility_list_marks_unknown_joints(read):
    (image,) = read([{"image": "a.jpg", "joints": pairs(LAYOUTS["mpii16"]), "joints_vis": [0] + [1] * 15}])
    assert image.source == "a.jpg" and image.scores[0, indices(["right_ankle", "right_knee"], UNION)].tolist() == [0, 1]


def test_logits_in_a_flat_list_keep_their_order(read):
    (image,) = read([{"keypoints": np.column_stack([pairs(), np.linspace(-1.5, 6, 17)]).ravel().tolist()}])
    assert (np.diff(image.scores[0, indices(COCO, UNION)]) > 0).all()


def test_people_with_too_few_joints_are_reported_and_the_rest_done(read, capsys):
    (image,) = read(annotations([0] * 51, flat(), flat()[:9] + [0] * 42, [5, 5, 2] * 17))
    assert image.identities == [1] and image.source == "a.jpg"
    assert "left out 3 of 4" in capsys.readouterr().err


def test_a_frame_of_junk_is_left_out(read):
    assert labels(read([{"frame": 0, "keypoints": flat(third=0.008)}, {"frame": 1, "keypoints": flat()}])) == [(1, [0])]


def test_a_name_that_is_not_understood_is_reported(read, capsys):
    assert_right(read([{"keypoints": [*NAMED[:-1], NAMED[-1] | {"name": "right_ankel"}]}]))
    assert "'right_ankel'" in capsys.readouterr().err


def test_normalised_coordinates_need_a_size(read):
    content = [{"keypoints": flat(scale=(640, 480))}]
    with pytest.raises(InputError, match="people.json.*--image-size"):
        read(content)
    assert_right(read(content, image_size=(640, 480)))


def test_human36m_order_is_not_taken_for_coco(read):
    assert_right(read([{"keypoints": flat(JOINTS)}], layout="h36m17"))
    without_legs = [None if name.endswith(("knee", "ankle")) else xy for name, xy in zip(JOINTS, pairs(JOINTS))]
    with pytest.raises(InputError, match="look like Human3.6M's"):
        read([{"keypoints": without_legs}])


def test_y_up_is_asked_about(read):
    content = [{"keypoints": [[x, 480 - y] for x, y in pairs()]}]
    with pytest.raises(InputError, match="people.json.*upside down.*--y-axis"):
        read(content)
    assert_right(read(content, y_axis="up", image_size=(640, 480)))


PERSON = {"keypoints": flat()}
SEQUENCES = {
    "mmpose": [{"frame_id": frame, "instances": [INSTANCE] if frame in (1, 4) else []} for frame in range(5)],
    "alphapose": [PERSON | {"image_id": f"{frame}.jpg", "idx": [0.0]} for frame in (1, 4)],
    "ids as floats": [PERSON | {"image_id": frame} for frame in (1.0, 4.0)],
    "alphapose open": {f"{frame}.jpg": {"people": [PERSON]} for frame in (1, 4)},
    "ultralytics": [[ULTRALYTICS] if frame in (1, 4) else [] for frame in range(5)],
    "mediapipe": [{"landmarks": [landmarks()] if frame in (1, 4) else []} for frame in range(5)],
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_frame_numbers_are_kept(read, name):
    assert labels(read(SEQUENCES[name])) == [(1, [0]), (4, [0])]


@pytest.mark.parametrize(
    ("people", "identities"),
    [
        ([PERSON | {"idx": 7}, PERSON | {"idx": 3.0}], [7, 3]),
        ([PERSON | {"idx": [0.0]}, PERSON | {"idx": [[0.0], [0.0]]}], [0, 1]),
        ([PERSON | {"person_id": [-1]}] * 2, [0, 1]),
        ([PERSON | {"id": 900100}], [0]),
        ([ULTRALYTICS | {"track_id": 12}], [12]),
        ([{"keypoints": NAMED, "id": 5}], [5]),
    ],
)
def test_tracks_are_kept(read, people, identities):
    assert read(people)[0].identities == identities


def test_a_file_for_each_frame_is_one_sequence(tmp_path, capsys):
    """Alone, the upside-down frame would be refused."""
    upright = np.reshape(flat(LAYOUTS["body25"]), (25, 3))
    paths = [tmp_path / f"cam01_{frame}.json" for frame in (1, 2, 3, 10)]
    for path, people in zip(paths, [[upright], [], [], [upright * (1, -1, 1) + (0, 480, 0)]]):
        path.write_text(json.dumps({"people": [{"pose_keypoints_2d": each.ravel().tolist()} for each in people]}))
    paths[2].write_text('{"people": [')
    assert labels(read_all(*paths)) == [(1, [0]), (10, [0])]
    assert "cam01_3.json: cannot be read" in capsys.readouterr().err


def test_unrelated_files_are_judged_apart(tmp_path, capsys):
    paths = [tmp_path / f"{name}.json" for name in ("normalised", "run1", "run2")]
    for path, scale in zip(paths, (500, 1, 1)):
        path.write_text(json.dumps([{"image_id": 1, "keypoints": flat(scale=scale)}]))
    assert labels(read_all(*paths)) == [(1, [0]), (1, [0])]
    assert "normalised.json: The coordinates are normalised" in capsys.readouterr().err


def deeplabcut(rows, individuals=(), coords=("x", "y", "likelihood"), index=("",)):
    columns = [("net", who, name, coord) for who in individuals or [""] for name in COCO for coord in coords]
    header = [
        [level, *index[1:], *cells]
        for level, cells in zip(("scorer", "individuals", "bodyparts", "coords"), zip(*columns))
    ]
    if not individuals:
        del header[1]
    return "".join(",".join(map(str, row)) + "\n" for row in header + rows)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text,
        lambda text: "\ufeffTrial 3\n\n" + text.replace("\n", "\r\n") + ",,,\r\n",
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t"),
    ],
)
def test_deeplabcut_as_spreadsheets_save_it(tmp_path, resave):
    (tmp_path / "walk.csv").write_bytes(resave(deeplabcut([[7, *flat()]])).encode())
    found = read_all(tmp_path / "walk.csv")
    assert_right(found)
    assert labels(found) == [(7, [0])]


def test_deeplabcut_individuals_and_labels(tmp_path):
    path = tmp_path / "walk.csv"
    path.write_text(deeplabcut([[0, *flat(), *flat()], [1, *[""] * 51, *flat()]], ["ann", "bob"]))
    assert labels(read_all(path)) == [(0, [0, 1]), (1, [1])]
    row = ["labeled-data", "walk", "img012.png", *np.ravel(pairs())]
    path.write_text(deeplabcut([row], coords="xy", index=[""] * 3))
    (picture,) = read_all(path)
    assert_right([picture])
    assert (picture.source, picture.frame) == ("labeled-data/walk/img012.png", 12)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2\n", "must be DeepLabCut's"),
        (deeplabcut([[0, *flat()[:20]]]), "line 4 has 21 cells"),
        (deeplabcut([[0, "12px", *flat()[1:]]]), "line 4 has '12px'"),
    ],
    ids=["another table", "cut short", "not a number"],
)
def test_a_bad_table_says_where(tmp_path, text, cause):
    (tmp_path / "walk.csv").write_text(text)
    with pytest.raises(InputError, match=f"walk.csv.*{cause}"):
        read_all(tmp_path / "walk.csv")


@pytest.mark.parametrize("shape", [(17, 3), (1, 17, 3), (1, 1, 17, 3), (1, 51)])
def test_numpy_arrays(tmp_path, shape):
    np.save(tmp_path / "points.npy", np.reshape(flat(), shape))
    assert_right(read_all(tmp_path / "points.npy"))


def test_numpy_archives_and_objects(tmp_path):
    np.savez(tmp_path / "walk.npz", keypoints=[[pairs()] * 2] * 3, scores=np.full((3, 2, 17), 0.7))
    found = read_all(tmp_path / "walk.npz")
    assert labels(found) == [(frame, [0, 1]) for frame in range(3)] and found[0].scores.max() == 0.7
    np.save(tmp_path / "objects.npy", np.array([{"keypoints": 1}]))
    with pytest.raises(InputError, match="objects.npy.*Object arrays"):
        read_all(tmp_path / "objects.npy")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"name": "a package"}, "has the keys"),
        ([{"keypoints": flat()[:-1]}], "50 numbers"),
        ([{"keypoints": flat()[:-3] + flat()[:9]}], "19 keypoints"),
        ([{"keypoints": flat()}, {"keypoints": flat()[:-3]}], "different numbers"),
        ([{"keypoints": [[1, 2, 3]] * 17, "keypoint_scores": [1] * 17}], "not 2D"),
    ],
)
def test_messages_name_the_file_and_the_cause(read, content, cause):
    with pytest.raises(InputError, match=f"people.json.*{cause}"):
        read(content)


KEYS = st.sampled_from(["keypoints", "people", "annotations", "images", "image_id", "categories", "keypoint_scores"])
LEAVES = st.none() | st.floats() | st.text(max_size=2) | st.just(flat())


@reuses_folder
@given(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=8))
def test_any_json_is_read_or_refused(read, content):
    try:
        assert all(image.points.shape[1:] == (21, 2) for image in read(content))
    except InputError as error:
        assert "people.json" in str(error)


@reuses_folder
@given(st.permutations(COCO))
def test_named_joints_may_come_in_any_order(read, names):
    assert_right(read(annotations(flat(names)) | {"categories": [{"keypoints": names}]}))


def test_real_coco_annotations(shared):
    found = read_all(shared / "photos/test_coco.json")
    assert {image.source for image in found} == {path.name for path in (shared / "photos").glob("*.jpg")}


def people_in(path):
    paths = sorted(path.iterdir()) if path.is_dir() else [path]
    return [person for frame in lift_files(paths, KeypointOptions(), 200, 0, None) for person in frame.people]


@pytest.mark.parametrize(
    ("name", "clean", "tolerance_mm"),
    [
        ("faint-legs.json", "clean-no-legs.json", 0.01),
        ("mpii-minus-one.json", "clean-no-legs.json", 35),  # it has no face
        ("body25b.json", "clean.json", 15),  # it also has a neck and a head
        ("mediapipe-xyz.json", "clean.json", 5),  # it has no scores
        *[
            (name, "clean.json", 0.01)
            for name in ("ultralytics.json", "named-points.json", "deeplabcut.csv", "points.npy")
        ],
    ],
)
def test_ordinary_files_give_the_clean_pose(shared, name, clean, tolerance_mm):
    (person,) = people_in(shared / "inputs" / name)
    (expected,) = people_in(shared / "inputs" / clean)
    assert (person.pose - expected.pose).norm(dim=-1).mean() < tolerance_mm


@pytest.mark.parametrize("name", ["gaps-mmpose.json", "gaps-openpose"])
def test_ordinary_files_keep_their_frames(shared, name):
    people = people_in(shared / "inputs" / name)
    assert [(person.frame, person.identity) for person in people] == [(1, 0), (4, 0), (5, 0), (6, 0)]


def test_an_ordinary_file_keeps_its_tracks(shared):
    people = people_in(shared / "inputs/gaps-alphapose-tracked.json")
    found = {(person.frame, person.identity, bool(person.keypoints[9, 0] > 700)) for person in people}
    assert found == {(frame, identity, identity == 2) for frame in (1, 4, 5, 6) for identity in (1, 2)}
