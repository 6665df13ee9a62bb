"""Input that exceeds a documented limit is rejected by name, within a small address space."""

import struct
import subprocess
import sys
import zipfile
import zlib

import pytest
import torch

from mien.errors import MienError
from mien.serialization.model import Model

MEMORY_LIMITED_SCRIPT = """
import resource, sys
from pathlib import Path
from mien.data.readers.manifest import read_manifest
from mien.data.readers.boxes import read_boxes
from mien.errors import MienError
from mien.io.images import read_image, set_pillow_pixel_limit
from mien.serialization.config_file import read_config
set_pillow_pixel_limit()
readers = {".csv": read_manifest, ".png": read_image, ".yaml": read_config, "": read_boxes}
used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 10**8,) * 2)
for path in sorted(Path(sys.argv[1]).iterdir()):
    try:
        readers[path.suffix](path)
    except MienError as error:
        print(error)
"""


def create_png(size):
    def create_chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + create_chunk(header)
        + create_chunk(b"IDAT" + zlib.compress(bytes(99)))
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_files_that_exceed_a_limit_are_rejected(tmp_path):
    aliases = "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
    entities = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 9}">' for i in range(12))
    files = {
        "aliases.yaml": (f"a0: &a0 [x]\n{aliases}".encode(), "limits of 50,000 values"),
        "deep.yaml": (b"a: " + b"[" * 5000, "32 levels"),
        "entities/a.xml": (
            f'<!DOCTYPE a [<!ENTITY e0 "x">{entities}]><a>&e12;</a>'.encode(),
            "XML",
        ),
        "huge.png": (create_png(16_000), "over 250 million pixels"),
        "huger.png": (create_png(60_000), "over 250 million pixels"),
        "infinite.yaml": (b"a: &a [*a]", "limits of"),
        "large/a.xml": (b" " * 11_000_000, "over 10 MB"),
        "long.csv": (b"path,label\n" + b"a,b\n" * 2_000_001, "over 2,000,000 lines"),
        "wide.csv": (b"path,label\n" + b"," * 30_000_000, "a line of over 1 MB"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    stdout = subprocess.check_output(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, tmp_path], text=True, timeout=60
    )
    for line, (name, (_, message)) in zip(stdout.splitlines(), files.items(), strict=True):
        assert line.startswith(str(tmp_path / name)) and message in line


@pytest.mark.parametrize("arguments", [{"convs": [10**9, 1, 1]}, {"dense_layers": 10**12}])
def test_checkpoint_spec_larger_than_its_weights_is_rejected(trained_runs, tmp_path, arguments):
    checkpoint = torch.load(trained_runs / "cnn/best.ckpt")
    checkpoint["arguments"] |= arguments
    torch.save(checkpoint, tmp_path / "a.ckpt")
    with pytest.raises(MienError, match=r"a\.ckpt: the network spec requires more parameters"):
        Model.load(tmp_path / "a.ckpt")


def test_checkpoint_decompression_bomb_is_rejected(trained_runs, tmp_path):
    (tmp_path / "a.ckpt").write_bytes((trained_runs / "cnn/best.ckpt").read_bytes())
    with zipfile.ZipFile(tmp_path / "a.ckpt", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/99", bytes(10**7))
    with pytest.raises(MienError, match="not a checkpoint"):
        Model.load(tmp_path / "a.ckpt")
