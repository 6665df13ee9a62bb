"""Measure how many test images have a related image in training, and how much mien over-merges.

Each peer's duplicate groups go through the same split as mien's inferred groups. Finally `audit` is
timed, which requires an idle machine and 2 GB of disk.
"""

import argparse
import json
import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from audit_speed import measure_audit_speed
from related_sets import create_sets, write_set

from mien.data.duplicates import find_connected_components
from mien.data.prepared import PreparedDataset
from mien.datamodules import ExpressionDataModule
from mien.errors import MienError

SPLIT_SEEDS = range(5)
# Each script sets `pairs` to the duplicate paths that it detects at its default settings.
PEER_SCRIPTS = {
    "CleanVision": """
from cleanvision import Imagelab
lab, kinds = Imagelab(root, verbose=False), ("exact_duplicates", "near_duplicates")
lab.find_issues({kind: {} for kind in kinds}, verbose=False)
pairs = [(group[0], path) for kind in kinds for group in lab.info[kind]["sets"] for path in group]
""",
    "imagededup": """
from imagededup.methods import PHash
duplicates = PHash(verbose=False).find_duplicates(root, recursive=True, num_enc_workers=0)
pairs = [(f"{root}/{first}", f"{root}/{other}")
         for first in duplicates for other in duplicates[first]]
""",
}


def measure_leakage(splits: np.ndarray, sources: np.ndarray) -> float:
    """Return the fraction of test images whose source also has a training image."""
    return float(np.isin(sources[splits == "test"], sources[splits == "train"]).mean())


def find_peer_groups(python: str, script: str, root: Path, data: PreparedDataset) -> np.ndarray:
    """Run a peer's `script` in the interpreter `python`, and return a cluster id per sample."""
    code = f"import json\nroot = {str(root)!r}\n{script}\nprint()\nprint(json.dumps(pairs))"
    output = subprocess.run([python, "-c", code], capture_output=True, text=True, check=True).stdout
    indices = {str(sample.path): index for index, sample in enumerate(data.table.samples)}
    pairs = [[indices[path] for path in pair] for pair in json.loads(output.splitlines()[-1])]
    return find_connected_components(np.reshape(pairs, (-1, 2)).astype(int), len(indices))


def measure_set(root: Path, sources: dict[str, str], peer_python: str | None) -> str:
    """Return the leakage and group count of mien and of each peer on the images at `root`."""
    try:
        data = ExpressionDataModule(root=str(root)).data
    except MienError as error:
        return str(error)
    groups = {"mien": data.cluster_ids}
    for name, script in PEER_SCRIPTS.items() if peer_python else ():
        groups[name] = find_peer_groups(str(peer_python), script, root, data)
    source_ids, cells = np.array([sources[sample.id] for sample in data.table.samples]), []
    for name, ids in groups.items():
        try:
            splits = [
                replace(data.rule, seed=seed).assign_splits(data.table, ids) for seed in SPLIT_SEEDS
            ]
            fractions = [measure_leakage(assignment, source_ids) for assignment in splits]
            leakage = f"{np.mean(fractions):.1%}"
        except MienError:
            leakage = "no split"
        cells.append(f"{name} {leakage} ({len(set(ids))} groups)")
    return f"{len(source_ids)} images of {len(set(source_ids))} sources; {', '.join(cells)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="contains artphoto/ and emotion-clips/")
    parser.add_argument("fer2013", type=Path)
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--peer", help="an interpreter that has cleanvision and imagededup")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["MIEN_CACHE"] = f"{directory}/cache"
        sets = create_sets(options.data, options.fer2013, options.split)
        for index, (name, create_images) in enumerate(sets.items()):
            root = Path(directory, str(index))
            sources = write_set(create_images(), root, export_names="export" in name)
            print(f"{name}: {measure_set(root, sources, options.peer)}", flush=True)
        faces = ExpressionDataModule(root=str(options.fer2013), dataset="fer2013").data
        is_dropped = faces.splits[faces.table.get_column("split") == "train"] == ""
        print(f"FER2013: {is_dropped.sum()} training images dropped, {is_dropped.mean():.1%}")
        photos = ExpressionDataModule(root=str(options.data / "artphoto"), dataset="artphoto").data
        max_size = np.unique_counts(photos.cluster_ids).counts.max()
        fraction = max_size / len(photos.splits)
        print(f"ArtPhoto: the largest group has {max_size} images, {fraction:.1%}")
        measure_audit_speed(
            options.fer2013, Path(directory), options.peer, PEER_SCRIPTS["CleanVision"]
        )


if __name__ == "__main__":
    main()
