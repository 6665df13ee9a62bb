"""Loading cached clips against decoding and detecting again, and peak memory by clip count.

Clips have the paper's size: 16 color frames of 224 pixels. Memory measurement requires Linux.
"""

import argparse
import os
import re
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from mien.data.table import SampleTable
from mien.datamodules import PigClipsDataModule


class RepeatedClipsDataModule(PigClipsDataModule):
    """Every fourth clip, repeated `repeat_count` times."""

    repeat_count = 1

    def read_samples(self, root: Path) -> SampleTable:
        table = super().read_samples(root)
        return replace(table, samples=table.samples[::4] * self.repeat_count)


def measure_loading(root: str, repeat_count: int) -> None:
    """Print the time per clip with a cold and a warm cache, and the process's peak RSS."""
    datamodule = RepeatedClipsDataModule(
        root=root, detector="faces", group_pattern=r"/(\d+)-", batch_size=4
    )
    datamodule.repeat_count = repeat_count
    source = datamodule.source  # loads the detector, which is not timed
    start_time = time.perf_counter()
    clip_count = len(source.decoded.pixels)
    decode_ms = 1000 * (time.perf_counter() - start_time) / clip_count
    loader, start_time = datamodule.train_dataloader(), time.perf_counter()
    loaded_count = sum(len(batch.images.float()) for batch in loader)
    load_ms = 1000 * (time.perf_counter() - start_time) / loaded_count
    [peak_kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(
        f"{clip_count} clips: {decode_ms:.0f} ms per clip to decode and detect, {load_ms:.1f} from "
        f"the cache, ratio {decode_ms / load_ms:.0f}; "
        f"{int(peak_kibibytes) * 1024 / 1e9:.2f} GB peak"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="class directories of clips, named <subject>-...")
    root = parser.parse_args().root
    with tempfile.TemporaryDirectory() as directory:
        os.environ["MIEN_CACHE"] = directory
        for repeat_count in (1, 5):
            measure_loading(root, repeat_count)


if __name__ == "__main__":
    main()
