"""Prediction on in-memory frames, and on a Motion JPEG stream that the tests serve on loopback."""

import io
import signal
import threading
import time
import traceback
from base64 import b64encode
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import find_free_port, read_csv, run_mien, start_interpreter, wait_for_exit
from PIL import Image

from mien import MienError, Predictor
from mien.inference.live_source import redact_url

PORTRAIT_PATH = Path(__file__).parents[1] / "docs/astronaut.jpg"
SECRET = "s3cret"


class CameraHandler(BaseHTTPRequestHandler):
    """Sends the portrait at 50 FPS, and disconnects after the server's `frame_limit`."""

    def do_GET(self):
        if self.headers["Authorization"] != f"Basic {b64encode(f'me:{SECRET}'.encode()).decode()}":
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            self.end_headers()
            return
        self.server.connection_count += 1
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace;boundary=frame")
        self.end_headers()
        jpeg = PORTRAIT_PATH.read_bytes()
        header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
        with suppress(OSError):
            for _ in range(self.server.frame_limit):
                self.wfile.write(header.encode() + jpeg + b"\r\n")
                time.sleep(0.02)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def camera():
    with ThreadingHTTPServer(("127.0.0.1", 0), CameraHandler) as server:
        server.frame_limit, server.connection_count = 10_000, 0
        server.name = f"http://127.0.0.1:{server.server_port}"
        server.url = server.name.replace("//", f"//me:{SECRET}@") + f"/{SECRET}?key={SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_each_record_is_yielded_before_the_next_frame_is_read():
    pixels, read_indices = np.array(Image.open(PORTRAIT_PATH)), []

    def generate_frames():
        for index in range(20):
            read_indices.append(index)
            yield np.roll(pixels, 2 * index, axis=1)

    for index, record in enumerate(Predictor().stream(generate_frames(), fps=10)):
        assert read_indices[-1] == index == record["frame"]
        assert (record["source"], record["time"]) == (None, index / 10)
        assert [face["track"] for face in record["faces"]] == [1]
    assert index == 19


def test_frame_range_applies_to_in_memory_frames():
    frames, predictor = np.zeros((30, 8, 8, 3), np.uint8), Predictor(detector="none")
    table = predictor.dataframe(frames, fps=10, start=0.7, end=2.2, every=5)
    assert table["frame"].tolist() == [7, 12, 17]
    [record] = predictor.stream(frames, whole=True)
    assert record["frame"] is None and len(record["faces"]) == 1


@pytest.mark.parametrize(
    ("frames", "options", "message"),
    [
        (np.zeros((8, 8, 3), np.uint8), {}, "use `predict`"),
        ([np.zeros((8, 8, 3), np.uint8), None], {}, "frame 1: an image must be"),
        ([np.zeros((8, 8, 3), np.uint8)], {"fps": 0}, "fps must be"),
    ],
)
def test_invalid_frames_are_rejected(frames, options, message):
    with pytest.raises(MienError, match=message):
        list(Predictor().stream(frames, **options))


def test_encoded_images_and_path_lists_match_paths():
    predictor, content = Predictor(), PORTRAIT_PATH.read_bytes()
    expected = predictor.predict(PORTRAIT_PATH)["faces"]
    with PORTRAIT_PATH.open("rb") as file:
        for image in (content, bytearray(content), io.BytesIO(content), file):
            assert predictor.predict(image)["faces"] == expected != []
    table = predictor.dataframe([PORTRAIT_PATH, str(PORTRAIT_PATH)])
    assert table.equals(predictor.dataframe(PORTRAIT_PATH, PORTRAIT_PATH)) and len(table) == 2
    assert predictor.dataframe([]).empty
    with pytest.raises(MienError, match="not an image"):
        predictor.predict(b"text")


def test_slow_consumer_gets_recent_frames(camera):
    with closing(Predictor().stream_live(camera.url)) as records:
        first = next(records)
        time.sleep(1)
        resume_time, second = datetime.now(UTC), next(records)
    assert second["frame"] - first["frame"] > 10 and second["source"] == camera.name
    assert (resume_time - datetime.fromisoformat(second["clock"])).total_seconds() < 0.5


def test_stream_reconnects_and_keeps_its_track(camera, caplog):
    camera.frame_limit = 25
    with closing(Predictor().stream_live(camera.url, end=30)) as records:
        before = list(islice(records, 1))
        after = next(record for record in records if record["frame"] > 30)
    assert camera.connection_count > 1 and after["time"] > 1
    assert before[0]["faces"] == after["faces"]
    assert SECRET not in caplog.text


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_stopped_command_writes_its_outputs_without_credentials(camera, tmp_path, signal_number):
    outputs = "--output=p.csv", "--summary=s.csv", "--timeline=t.svg"
    process = start_interpreter("predict", "--stream", camera.url, *outputs, cwd=tmp_path)
    path = tmp_path / "p.csv"
    while process.poll() is None and not (path.exists() and path.stat().st_size > 3000):
        time.sleep(0.05)
    process.send_signal(signal_number)
    texts = [*wait_for_exit(process), *(path.read_text() for path in tmp_path.iterdir())]
    assert len(texts) == 6 and SECRET not in "".join(texts)
    rows, [summary] = read_csv(path), read_csv(tmp_path / "s.csv")
    assert datetime.fromisoformat(rows[0]["clock"]).tzinfo and rows[0]["source"] == camera.name
    assert float(summary["seconds_visible"]) > 0 and len(read_csv(tmp_path / "t.csv")) == 1


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("--stream http://you:{secret}@{host}/a", "cannot connect .*401"),
        ("--stream rtsp://me:{secret}@127.0.0.1:{closed}/a", "cannot connect"),
        ("--stream rtsp://me:{secret}/x@127.0.0.1:{closed}/a", "percent-encode"),
        ("--stream file:///{secret}", "must start with"),
        ("http://me:{secret}@{host}/a", "is a URL"),
        ("--camera rtsp://me:{secret}@{host}", "invalid int value"),
        ("--stream http://me:{secret}@{host} --annotate a", "does not work with --stream"),
        ("a.jpg --model srt://127.0.0.1:{closed}?passphrase={secret}", "is a URL"),
        ("--camera 99", "camera 99: cannot connect"),
        ("--camera 0 a.jpg", "give one of"),
    ],
)
def test_errors_omit_credentials(camera, template, message):
    host = camera.name.removeprefix("http://")
    arguments = template.format(secret=SECRET, host=host, closed=find_free_port()).split()
    with pytest.raises(MienError, match=message) as error:
        run_mien("predict", *arguments)
    assert SECRET not in str(error.value)
    if "connect" in message:
        assert SECRET not in "".join(traceback.format_exception(error.value))


def test_segmented_stream_is_played_in_real_time(tmp_path):
    with av.open(
        tmp_path / "a.m3u8", "w", options={"hls_time": "1", "hls_flags": "omit_endlist"}
    ) as container:
        stream = container.add_stream("libx264", 10, {"g": "10"}, width=64, height=64)
        for _ in range(20):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 64)))))
        container.mux(stream.encode())
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"HTTP://127.0.0.1:{server.server_port}/a.m3u8"
        with closing(Predictor(detector="none").stream_live(url, end=30)) as records:
            record = next(record for record in records if record["frame"] >= 10)
        server.shutdown()
    assert record["time"] > 0.9


def test_redaction_keeps_only_scheme_host_and_port():
    assert redact_url("rtsp://me:p@ss@cam.test:554/user=a_password=b") == "rtsp://cam.test:554"
    assert redact_url("https://[::1]:8443?token=b") == "https://[::1]:8443"
