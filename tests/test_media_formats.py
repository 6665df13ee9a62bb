"""Containers, orientations, bit depths and HDR give the same frames as an 8-bit SDR file."""

import wave
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
import skimage.data
import tifffile
from PIL import Image, ImageOps
from test_video import draw_frame_number, read_frame_number

from mien import Predictor
from mien.io.containers import is_video
from mien.io.images import convert_to_image, read_image
from mien.io.tone_mapping import HLG, PQ, apply_tone_mapping
from mien.io.video import ALL_FRAMES, FrameRange, open_video

FRAME_COUNT, FRAME_RATE = 40, 10
B_FRAME_OPTIONS = {"x264-params": "keyint=12:b-adapt=0:scenecut=0"}
FRAGMENTED_MP4_OPTIONS = {
    "output_ts_offset": "1000",
    "movflags": "frag_keyframe+delay_moov+frag_discont",
}


def encode_counter(path, container_format, codec, codec_options=None, container_options=None):
    with av.open(path, "w", container_format, container_options=container_options) as container:
        stream = container.add_stream(codec, FRAME_RATE, codec_options, width=192, height=64)
        stream.codec_context.pix_fmt = "yuv420p"
        for index in range(FRAME_COUNT):
            container.mux(
                stream.encode(av.VideoFrame.from_image(draw_frame_number(index, (192, 64))))
            )
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    "arguments",
    [
        ("a.avi", "avi", "libx264", B_FRAME_OPTIONS),
        ("b.avi", "avi", "mpeg4", {"bf": "2"}),
        ("a.h264", "h264", "libx264", B_FRAME_OPTIONS),
        ("a.m2v", "mpeg2video", "mpeg2video", {"bf": "2"}),
        ("a.MOD", "mpegts", "mpeg2video"),
        ("no-suffix", "matroska", "libx264", B_FRAME_OPTIONS),
        ("late.mp4", "mp4", "libx264", B_FRAME_OPTIONS, FRAGMENTED_MP4_OPTIONS),
    ],
    ids=lambda arguments: arguments[0],
)
def test_frame_indices_and_times_match_in_every_container(tmp_path, arguments):
    path = encode_counter(tmp_path / arguments[0], *arguments[1:])
    assert is_video(path)
    with open_video(path) as video:
        frames = [
            (index, frame.time, read_frame_number(frame.to_image()))
            for index, frame in video.read_indexed_frames(ALL_FRAMES)
        ]
        expected = [(index, index / FRAME_RATE, index) for index in range(FRAME_COUNT)]
        np.testing.assert_allclose(frames, expected, atol=1e-3)
        assert video.duration == pytest.approx(FRAME_COUNT / FRAME_RATE, abs=0.11)
        for start in (25, 26, 7, 39, 0):
            index, frame = next(video.read_indexed_frames(FrameRange(start / FRAME_RATE)))
            assert (index, read_frame_number(frame.to_image())) == (start, start)


def test_non_media_files_are_skipped_and_logged(tmp_path, caplog):
    video = encode_counter(tmp_path / "a.h264", "h264", "libx264")
    (tmp_path / "notes.txt").write_text("A line of text, which FFmpeg could render.\n" * 999)
    (tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile a.h264\n")
    draw_frame_number(1).save(tmp_path / "preview.THM", "JPEG")
    with wave.open(str(tmp_path / "sound.wav"), "w") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000))
    assert Predictor().list_inputs(tmp_path) == [video]
    assert "skipping 4 files that are not an image or video: list.ffconcat" in caplog.text


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_display_matrix_is_applied(tmp_path, degrees, mirrored):
    stored = Image.fromarray(skimage.data.astronaut()).resize((96, 64))
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264rgb", 25, {"qp": "0"}, width=96, height=64)
        stream.codec_context.pix_fmt = "rgb24"
        stream.set_display_rotation(degrees, hflip=mirrored)
        container.mux([*stream.encode(av.VideoFrame.from_image(stored)), *stream.encode()])
    expected = stored.rotate(degrees, expand=True)
    with open_video(tmp_path / "a.mp4") as video:
        image = next(video.read_frames()).to_image()
    assert np.array_equal(image, ImageOps.mirror(expected) if mirrored else expected)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_bit_depth_is_scaled(tmp_path, bit_depth, mode):
    expected = Image.fromarray(skimage.data.astronaut()[:64, :96]).convert(mode)
    pixels = np.asarray(expected).astype(np.uint16) << bit_depth - 8
    cv2.imwrite(str(tmp_path / "a.png"), np.atleast_3d(pixels)[..., ::-1])
    tifffile.imwrite(tmp_path / "a.tif", np.rot90(pixels), extratags=[(274, "H", 1, 6)])
    tifffile.imwrite(tmp_path / "b.tif", pixels, compression="zlib", tile=(32, 32), byteorder=">")
    for image in (*map(read_image, tmp_path.iterdir()), convert_to_image(pixels)):
        assert np.array_equal(image, expected.convert("RGB"))


@pytest.mark.parametrize(("transfer", "gray_card", "white"), [(PQ, 0.38, 0.58), (HLG, 0.38, 0.75)])
def test_tone_mapping_matches_bt2408_levels(transfer, gray_card, white):
    def map_signal(signal):
        image = Image.new("RGB", (1, 1), (round(255 * signal),) * 3)
        return apply_tone_mapping(image, transfer).getpixel((0, 0))[1]

    assert map_signal(gray_card) == pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=3)
    assert map_signal(0) == 0 and 230 < map_signal(white) < map_signal(white + 0.1) <= 255


def test_pq_video_matches_sdr_source(tmp_path):
    source = np.asarray(Image.fromarray(skimage.data.astronaut()).resize((128, 128))) * 0.8
    bt709_to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    power = ((source / 255) ** 2.4 @ np.transpose(bt709_to_bt2020) * 0.0203) ** 0.1593017578125
    signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    frame = av.VideoFrame.from_ndarray(np.uint16(signal * 65535), "rgb48le")
    frame = frame.reformat(format="yuv444p10le", dst_colorspace="bt2020", dst_color_range="MPEG")
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", Fraction(25), width=128, height=128)
        encoder = stream.codec_context
        encoder.pix_fmt, encoder.color_trc, encoder.colorspace = "yuv444p10le", PQ, 9
        container.mux([*stream.encode(frame), *stream.encode()])
    with open_video(tmp_path / "a.mkv") as video:
        assert np.abs(next(video.read_frames()).to_image() - source).mean() < 3
