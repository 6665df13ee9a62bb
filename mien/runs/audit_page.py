"""An audit's groups as thumbnails, in one self-contained page."""

from pathlib import Path
from typing import Any

import numpy as np

from mien.data.source import DataSource
from mien.io.images import convert_to_image, get_middle_frame, read_image
from mien.runs.report import write_page
from mien.serialization.gallery import THUMBNAIL_SIZE, encode_jpeg

_SECTIONS = {
    "inferred_groups": "Inferred groups",
    "near_duplicate_groups": "Near duplicates",
    "duplicate_groups": "Identical images",
}
_MAX_GROUP_COUNT, _MAX_IMAGE_COUNT = 100, 12  # in each section, and in each group


def write_audit_page(path: Path, findings: dict[str, Any], source: DataSource) -> None:
    """Write the groups in `findings`, which is the audit of `source`, to the page at `path`.

    Args:
        path: The HTML file to write.
        findings: The audit's results.
        source: The audited data, which provides the thumbnails.
    """
    samples = source.raw_table.samples
    indices = {sample.id: index for index, sample in enumerate(samples)}

    def encode_thumbnail(index: int) -> str:
        if isinstance(file := samples[index].image, Path) and source.preprocessing.frames == 1:
            image = read_image(file)
        else:
            image = convert_to_image(get_middle_frame(source.decoded.pixels[index]))
        return encode_jpeg(np.asarray(image), THUMBNAIL_SIZE)

    def sample_group(ids: list[str]) -> tuple[int, dict[str, str]]:
        step = -(-len(ids) // _MAX_IMAGE_COUNT)
        return len(ids), {name: encode_thumbnail(indices[name]) for name in ids[::step]}

    sections = [
        (title, findings[key], list(map(sample_group, findings["details"][key][:_MAX_GROUP_COUNT])))
        for key, title in _SECTIONS.items()
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_page(path, "audit.html", title=findings["source"], findings=findings, sections=sections)
