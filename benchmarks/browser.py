"""Driving `mien label` in Chromium. Run alone, it measures the page's latency with 10,000 clips."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from measuring import CLI_PATH
from playwright.sync_api import Page, sync_playwright

RATER = "script"
_CLIP_COUNT, _ANSWER_COUNT = 10_000, 100
_THINKING_MILLISECONDS = 500
# Resolves at the first animation frame in which another clip is on stage and has a picture.
_LATENCY_SCRIPT = """() => new Promise((resolve) => {
  const getClip = () => document.querySelector("#stage video");
  const [previous, start] = [getClip(), performance.now()];
  const poll = () => getClip() !== previous && getClip().readyState >= 2
    ? resolve(performance.now() - start) : requestAnimationFrame(poll);
  document.dispatchEvent(new KeyboardEvent("keydown", { key: "1" }));
  poll();
})"""


@contextmanager
def open_label_page(*arguments: object) -> Iterator[Page]:
    """Run `mien label` with `arguments`, and yield its page."""
    command = [sys.executable, str(CLI_PATH), "label", *map(str, arguments)]
    flags = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            url = process.stdout.readline().split()[1]
            with sync_playwright() as playwright:
                executable = shutil.which("chromium")
                page = playwright.chromium.launch(executable_path=executable, args=flags).new_page()
                page.goto(f"{url}#rater={RATER}")
                page.wait_for_selector("#stage > *")
                yield page
        finally:
            process.kill()


def press_key(page: Page, key: str) -> None:
    """Press a key that sends an answer, and wait until the page has changed."""
    undo_button = page.query_selector("#actions button:last-child")
    page.keyboard.press(key)
    page.wait_for_function("(button) => !button.isConnected", arg=undo_button)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, help="a directory of MP4 files, which are repeated")
    with tempfile.TemporaryDirectory() as directory:
        paths = sorted(parser.parse_args().clips.rglob("*.mp4"))
        copies = [shutil.copyfile(p, Path(directory, f"{i}.mp4")) for i, p in enumerate(paths)]
        for index in range(len(copies), _CLIP_COUNT):
            os.link(copies[index % len(copies)], Path(directory, f"{index}.mp4"))
        with open_label_page(directory, "--scheme=pig_emotions") as page:
            latencies = []
            for _ in range(_ANSWER_COUNT):
                page.wait_for_timeout(_THINKING_MILLISECONDS)
                latencies.append(page.evaluate(_LATENCY_SCRIPT))
    print("median {:.0f} ms, 95th percentile {:.0f} ms".format(*np.percentile(latencies, [50, 95])))


if __name__ == "__main__":
    main()
