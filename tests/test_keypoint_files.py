import json

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from diffpose.geometry import project, standing_pose, with_face
from diffpose.io.keypoints.reading import FILE_LAYOUTS, read_keypoints
from diffpose.skeleton import COCO, JOINTS, LAYOUTS, UNION, indices
from diffpose.support.errors import InputError

PIXELS = (800 * project(with_face(standing_pose()), torch.tensor([0, 0, 4000.0])) + 240).double().numpy()
reuses_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def pairs(names=COCO, scale=1):
    return (PIXELS[indices(names, UNION)] / scale).tolist()


def flat(names=COCO, third=0.9, scale=1):
    return [value for point in pairs(names, scale) for value in (*point, third)]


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
        return read_keypoints(tmp_path / "people.json", **options)

    return read


def assert_right(found, joints=("left_wrist", "right_knee", "nose")):
    (image,) = found
    assert np.allclose(image.points[0, indices(joints, LAYOUTS[image.layout])], PIXELS[indices(joints, UNION)])


INSTANCE = {"keypoints": pairs(), "keypoint_scores": [0.9] * 17, "bbox": [[0, 0, 9, 9]]}
MMPOSE_H36M = [{"pelvis": "root", "nose": "neck_base"}.get(name, name.replace("ankle", "foot")) for name in JOINTS]
FILES = {
    "coco annotations": annotations(flat(third=2)),
    "coco normalised": annotations(flat(third=2, scale=(640, 480))),
    "coco results": [{"image_id": 7, "category_id": 1, "keypoints": flat(third=1), "score": 0.9}],
    "coco results without flags": [{"image_id": 7, "category_id": 1, "keypoints": flat(third=0), "score": 0.9}],
    "openpose": {"version": 1.3, "people": [{"person_id": [-1], "pose_keypoints_2d": flat(LAYOUTS["body25"])}]},
    "openpose 18": {"version": 1.0, "people": [{"pose_keypoints": flat(FILE_LAYOUTS["openpose18"])}]},
    "alphapose": [{"image_id": "a.jpg", "keypoints": flat(LAYOUTS["halpe26"], 2.5), "score": 3, "idx": [0]}],
    "alphapose cmu": {"a.jpg": {"version": "0.3", "bodies": [{"joints": flat(FILE_LAYOUTS["openpose18"])}]}},
    "mmpose inferencer": [INSTANCE],
    "mmpose whole body": [{"keypoints": pairs(FILE_LAYOUTS["wholebody133"]), "keypoint_scores": [1] * 133}],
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
    names = FILE_LAYOUTS["openpose18"]
    assert (names[8], names[11], names[14], names[17]) == ("right_hip", "left_hip", "right_eye", "left_ear")


@pytest.mark.parametrize("content", [[], {"people": []}, {"people": None}, annotations(), annotations(None)])
def test_no_people(read, content):
    assert read(content) == []


def test_nulls_are_unknown_joints(read):
    points = [None, [None, None], *pairs()[2:]]
    (image,) = read([{"keypoints": points, "keypoint_scores": [1, 1, None, *[1] * 14]}, None])
    assert image.scores[0].tolist() == [0] * 3 + [1] * 14 and np.isnan(image.points[0, :3]).all()


def test_people_with_too_few_joints_are_reported_and_the_rest_done(read, capsys):
    (image,) = read(annotations([0] * 51, flat(), flat()[:9] + [0] * 42, [5, 5, 2] * 17))
    assert image.identities == [1] and image.image == "a.jpg"
    assert "left out 3 of 4" in capsys.readouterr().err


def test_normalised_coordinates_need_a_size(read):
    content = [{"keypoints": flat(scale=(640, 480))}]
    with pytest.raises(InputError, match="people.json.*--image-size"):
        read(content)
    assert_right(read(content, image_size=(640, 480)))


def test_human36m_order_is_not_taken_for_coco(read):
    content = [{"keypoints": flat(JOINTS)}]
    with pytest.raises(InputError, match="look like Human3.6M's"):
        read(content)
    assert_right(read(content, layout="h36m17"))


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
        assert all(image.points.shape[1:] == (17, 2) for image in read(content))
    except InputError as error:
        assert "people.json" in str(error)


@reuses_folder
@given(st.permutations(COCO))
def test_named_joints_may_come_in_any_order(read, names):
    assert_right(read(annotations(flat(names)) | {"categories": [{"keypoints": names}]}))


def test_real_coco_annotations(shared):
    found = read_keypoints(shared / "photos/test_coco.json")
    assert {image.image for image in found} == {path.name for path in (shared / "photos").glob("*.jpg")}
