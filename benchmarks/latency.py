"""The latency of live prediction: from sending a frame over loopback to receiving its record."""

import argparse
import io
import socket
import threading
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from mien import Predictor
from mien.io.video import open_video

_FRAME_RATE, _FRAME_COUNT, _WARMUP_COUNT = 30, 600, 60
_HEADER = b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace;boundary=frame\r\n\r\n"


def serve_frames(server: socket.socket, jpegs: list[bytes], send_times: list[float]) -> None:
    """Send Motion JPEG to one client, as a network camera does, and append to `send_times`."""
    with server.accept()[0] as connection:
        connection.sendall(_HEADER)
        start_time = time.perf_counter()
        for number, jpeg in enumerate(islice(cycle(jpegs), _FRAME_COUNT + _FRAME_RATE)):
            time.sleep(max(0, start_time + number / _FRAME_RATE - time.perf_counter()))
            send_times.append(time.perf_counter())
            header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            if number < _FRAME_COUNT + 2:
                connection.sendall(header.encode() + jpeg + b"\r\n")


def format_latencies(seconds: list[float]) -> str:
    """Summarize latencies in milliseconds."""
    median, high = 1000 * np.percentile(seconds, [50, 95])
    return f"median {median:.1f} ms, 95th percentile {high:.1f} ms, {len(seconds)} frames"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path, help="is resized to 854x480")
    with open_video(parser.parse_args().video) as video:
        frames = [frame.to_image().resize((854, 480)) for frame in video.read_frames()]
    predictor, jpegs, send_times = Predictor(), [], list[float]()
    for frame in frames:
        frame.save(buffer := io.BytesIO(), "JPEG", quality=85)
        jpegs.append(buffer.getvalue())

    arrays = islice(cycle(map(np.asarray, frames)), _FRAME_COUNT)
    times = [time.perf_counter() for _ in predictor.stream(arrays, fps=_FRAME_RATE)]
    print(f"In memory: {format_latencies(np.diff(times)[_WARMUP_COUNT:].tolist())}")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve_frames, args=(server, jpegs, send_times), daemon=True).start()
        latencies = []
        for record in predictor.stream_live(f"http://127.0.0.1:{server.getsockname()[1]}"):
            if (number := record["frame"] or 0) >= _FRAME_COUNT:
                break
            if number >= _WARMUP_COUNT:
                latencies.append(time.perf_counter() - send_times[number])
    print(f"Motion JPEG over loopback: {format_latencies(latencies)}")


if __name__ == "__main__":
    main()
