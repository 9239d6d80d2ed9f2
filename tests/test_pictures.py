"""Photos and videos are read as a viewer shows them."""

import struct
import zlib

import av
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from skimage.data import astronaut
from video_fixtures import blank_packet, film

from diffpose.io.folders import files_in, kind_of
from diffpose.io.frames import apply_display_matrix
from diffpose.io.images import read_image
from diffpose.io.videos import read_video
from diffpose.support.errors import InputError

PHOTO = astronaut()[::2, :400:2].copy()
PANNING = [PHOTO[:96, 4 * step : 4 * step + 128] for step in range(16)]


def difference(first, second):
    return abs(first.astype(float) - second).mean()


@pytest.mark.parametrize(
    ("mode", "name"),
    [("CMYK", "a.JPG"), ("P", "a.gif"), ("RGBA", "a.png"), ("L", "a.bmp"), ("LA", "a.png"), ("RGB", "a.webp")],
)
def test_colour_modes(tmp_path, mode, name):
    picture = Image.fromarray(PHOTO).convert(mode)
    picture.save(tmp_path / name, quality=95)
    assert difference(read_image(tmp_path / name), np.asarray(picture.convert("RGB"))) < 4


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_sixteen_bits(tmp_path, name):
    Image.fromarray(PHOTO[..., 1].astype(np.uint16) * 257).save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), PHOTO[..., [1, 1, 1]])


def test_transparent_is_white():
    assert (read_image(np.zeros((9, 9, 4), np.uint8)) == 255).all()


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    Image.new("L", (1, 1)).save(path := tmp_path / "huge.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match="huge.png.*limit"):
        read_image(path)


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "renamed.jpg", "no suffix"])
def test_heic_is_read_upright(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    heif = pillow_heif.from_pillow(Image.fromarray(np.rot90(PHOTO)))
    heif.save(tmp_path / name, quality=95, exif=exif.tobytes())
    assert files_in(tmp_path) == [tmp_path / name]
    assert difference(read_image(tmp_path / name), PHOTO) < 4


def test_a_colour_profile_is_applied_and_a_broken_one_passed_over(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")  # red for blue
    Image.fromarray(PHOTO[..., ::-1]).save(tmp_path / "swapped.png", icc_profile=swapped)
    Image.fromarray(PHOTO).save(tmp_path / "broken.png", icc_profile=srgb[:100])
    assert difference(read_image(tmp_path / "swapped.png"), PHOTO) < 1
    assert np.array_equal(read_image(tmp_path / "broken.png"), PHOTO)


def test_further_pages_are_mentioned(tmp_path, capsys):
    Image.fromarray(PHOTO).save(tmp_path / "scan.tif", save_all=True, append_images=[Image.fromarray(255 - PHOTO)])
    assert np.array_equal(read_image(tmp_path / "scan.tif"), PHOTO)
    assert "Only the first is read" in capsys.readouterr().err


# Each matrix, and what the ffmpeg program shows of a picture that is stored with it.
DISPLAYED = [
    ([[1, 0], [0, 1]], lambda image: image),
    ([[-1, 0], [0, 1]], np.fliplr),
    ([[1, 0], [0, -1]], np.flipud),
    ([[-1, 0], [0, -1]], lambda image: np.rot90(image, 2)),
    ([[0, -1], [1, 0]], np.rot90),
    ([[0, 1], [-1, 0]], lambda image: np.rot90(image, -1)),
    ([[0, 1], [1, 0]], lambda image: np.flipud(np.rot90(image))),
    ([[0, -1], [-1, 0]], lambda image: np.fliplr(np.rot90(image))),
    ([[0.866, 0.5], [-0.5, 0.866]], lambda image: np.asarray(Image.fromarray(image).rotate(-30))),
]


@pytest.mark.parametrize(("matrix", "show"), DISPLAYED)
def test_every_display_matrix(tmp_path, matrix, show):
    odd = PHOTO[:101, :75]
    path = film(tmp_path / "12:30.MOV", [odd] * 2, matrix=matrix)
    assert [difference(frame.image, show(odd)) < 8 for frame in read_video(path)] == [True, True]


SQUARE_MATRICES = st.sampled_from([np.array(matrix) for matrix, _ in DISPLAYED[:8]])


@given(SQUARE_MATRICES, SQUARE_MATRICES, st.floats(0.1, 2**16))
def test_display_matrices_compose_at_any_scale(first, second, scale):
    in_turn = apply_display_matrix(apply_display_matrix(PHOTO, first), second)
    assert np.array_equal(in_turn, apply_display_matrix(PHOTO, scale * first @ second))


def test_hdr_is_tone_mapped(tmp_path):
    """The PQ curve puts the white of paper, 203 nits, at 58% of its range, which would show as a mid grey."""
    tags = {"x264-params": "transfer=smpte2084:colorprim=bt2020:colormatrix=bt2020nc"}
    paper = np.full((32, 32, 3), round(0.58 * 255), np.uint8)
    (frame,) = read_video(film(tmp_path / "hdr.mp4", [paper], pixels="yuv420p10le", encoder=tags))
    assert frame.image.mean() > 200


@pytest.mark.parametrize(
    ("name", "codec", "format"),
    [
        ("a.mkv", "libx264", None),
        ("a.avi", "mpeg4", None),
        ("b-frames.avi", "libx264", None),
        ("a.ts", "libx264", None),
        ("a.nut", "ffv1", None),
        ("a.h264", "libx264", None),
        ("a.vob", "mpeg2video", None),
        ("a.mxf", "mpeg2video", None),
        ("a.y4m", "rawvideo", None),
        ("download", "mpeg4", "mp4"),
    ],
)
def test_containers(tmp_path, name, codec, format):
    path = film(tmp_path / name, PANNING, codec, rate=25, format=format)
    assert files_in(tmp_path) == [path] and kind_of(path) == "video"
    assert np.allclose([frame.time for frame in read_video(path)], np.arange(16) / 25)


def test_tags_need_not_be_utf8(tmp_path):
    path = film(tmp_path / "old.avi", PANNING, "mpeg4")
    path.write_bytes(path.read_bytes().replace(b"Lavf", "Café".encode("latin-1")))
    assert len(list(read_video(path))) == 16


def test_a_gif_is_a_video_if_it_moves(tmp_path):
    first, *rest = map(Image.fromarray, PANNING[:3])
    first.save(tmp_path / "still.gif")
    first.save(tmp_path / "moving.gif", save_all=True, append_images=rest, duration=100)
    assert [kind_of(tmp_path / name) for name in ("still.gif", "moving.gif")] == ["photo", "video"]
    assert np.allclose([frame.time for frame in read_video(tmp_path / "moving.gif")], [0, 0.1, 0.2])


@pytest.mark.parametrize("b_frames", [0, 2])
@pytest.mark.parametrize("packet", [0, 3, 15])
def test_a_bad_packet_costs_only_its_own_frames(tmp_path, capsys, packet, b_frames):
    path = film(tmp_path / "bad.mp4", PANNING, encoder={"x264-params": f"keyint=4:bframes={b_frames}:b-adapt=0"})
    lost = round(10 * blank_packet(path, packet))
    frames = list(read_video(path))
    missing = set(range(16)) - {frame.number for frame in frames}
    assert lost in missing and {number // 4 for number in missing} == {lost // 4}
    assert np.allclose([frame.time for frame in frames], [frame.number / 10 for frame in frames])
    assert all(difference(each.image, PANNING[each.number]) < 8 for each in frames if each.number // 4 != lost // 4)
    assert f"{len(missing)} of its 16 frames are lost" in capsys.readouterr().err


def test_packets_that_the_container_lost_are_counted(tmp_path, capsys):
    path = film(tmp_path / "bad.ts", PANNING, encoder={"x264-params": "bframes=0"})
    with av.open(str(path)) as container:
        places = [packet.pos for packet in container.demux()]
    content = path.read_bytes()
    path.write_bytes(content[: places[5] + 188] + content[places[8] :])  # MPEG-TS comes in pieces of 188 bytes
    assert [frame.number for frame in read_video(path)][-3:] == [13, 14, 15]
    assert "the video is damaged" in capsys.readouterr().err


def test_real_files_show_what_their_clean_twins_do(shared):
    inputs = shared / "inputs"
    assert difference(read_image(inputs / "phone.HEIC"), read_image(inputs / "clean.jpg")) < 3
    clean = [frame.image for frame in read_video(inputs / "clean.mp4")]
    for name, lost in {"mirror-flag": None, "flip-flag": None, "one-bad-packet": 3}.items():
        frames = list(read_video(inputs / f"{name}.mp4"))
        assert [frame.number for frame in frames] == [number for number in range(12) if number != lost]
        assert all(difference(frame.image, clean[frame.number]) < 4 for frame in frames)
