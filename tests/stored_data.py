"""The synthetic data of the stored runs: checkerboards in integer arithmetic, which is exact."""

import numpy as np
from PIL import Image

_BOX = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"


def draw_pattern(index, size=48):
    y, x = np.mgrid[:size, :size]
    cell_size = 6 + 4 * (index % 2)
    cells = ((x + index) // cell_size + y // cell_size) % 2
    return cells * 150 + (x * y + index) % 23 + 3 * index


def write_patterns(directory):
    lines = ["emotion,pixels,Usage"]
    for index, usage in enumerate(["Training"] * 12 + ["PublicTest"] * 4 + ["PrivateTest"] * 4):
        lines.append(f"{index % 2},{' '.join(map(str, draw_pattern(index).ravel()))},{usage}")
    (directory / "fer2013.csv").write_text("\n".join(lines))
    return directory


def write_pattern_clips(directory):
    """Frame directories with a manifest, whose boxes are part of each clip's digest."""
    lines = ["path,label,group,x1,y1,x2,y2"]
    for index in range(16):
        (directory / f"clip{index}").mkdir()
        for frame_index in range(4):
            pixels = np.roll(draw_pattern(index), frame_index, axis=0).astype(np.uint8)
            Image.fromarray(pixels).save(directory / f"clip{index}/{frame_index}.png")
        lines.append(f"clip{index},c{index % 2},animal{index // 2},{index},4,{index + 28},32.5")
    (directory / "manifest.csv").write_text("\n".join(lines))
    return directory


def write_pattern_boxes(directory):
    for index in range(16):
        pixels, left = draw_pattern(index, 64).astype(np.uint8) // 4, 4 + 2 * index
        pixels[20:44, left : left + 24] = 255
        Image.fromarray(pixels).save(directory / f"{index}.png")
        (directory / f"{index}.xml").write_text(
            f"<annotation><filename>{index}.png</filename>"
            "<size><width>64</width><height>64</height></size>"
            f"<object><name>face</name>{_BOX.format(left, 20, left + 24, 44)}</object></annotation>"
        )
    return directory
