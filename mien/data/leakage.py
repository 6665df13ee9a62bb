"""What a model remembers of its training data, so that it is never evaluated on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mien.data.decoding import compute_digest
from mien.data.prepared import PreparedDataset
from mien.errors import MienError


@dataclass(frozen=True)
class TrainingRecord:
    """The training data of a model and of every model that it took weights from.

    Args:
        digests: Hashes of the images and subjects.
        embeddings: Embeddings of the images, which match altered versions of them.
        fingerprint: That of its own run's dataset.
        weight_hashes: Hashes of the files that its initial weights came from.
    """

    digests: np.ndarray
    embeddings: np.ndarray
    fingerprint: dict[str, str]
    weight_hashes: Sequence[str] = ()

    @classmethod
    def from_dataset(cls, data: PreparedDataset, *, has_embeddings: bool) -> Self:
        """Record the training split of a dataset.

        Args:
            data: The dataset.
            has_embeddings: Whether to record the images' embeddings too.

        Returns:
            The record.
        """
        indices = data.get_indices("train")[: None if has_embeddings else 0]
        return cls(_collect_digests(data), data.decoded.embeddings[indices], data.fingerprint)

    def merge(self, *others: Self) -> Self:
        """Add the images and subjects of other records.

        Args:
            others: The records to add.

        Returns:
            A new record, with this one's `fingerprint` and `weight_hashes`.
        """
        records = (self, *others)
        digests = np.unique(np.concatenate([record.digests for record in records]))
        embeddings = np.unique(np.concatenate([record.embeddings for record in records]), axis=0)
        return replace(self, digests=digests, embeddings=embeddings)


def check_data_leakage(
    data: PreparedDataset,
    split: str,
    record: TrainingRecord,
    model_name: object,
    *,
    match_altered: bool = True,
) -> None:
    """Refuse to evaluate a model on images or subjects that it was trained on.

    Args:
        data: The dataset.
        split: The split to evaluate on.
        record: The model's training data.
        model_name: Its name in the error message.
        match_altered: Whether rotated, cropped or recolored versions count too.

    Raises:
        MienError: If `split` overlaps `record`.
    """
    indices, digests = data.get_indices(split), data.get_digests(split)
    ids, source = data.table.get_column("id"), data.table.source
    is_paper_protocol = data.rule.protocol == "paper"
    is_leaked = np.isin(digests, record.digests)
    if is_paper_protocol:  # the duplicates in a published split are part of that protocol
        is_leaked &= ~np.isin(digests, data.get_digests("train"))
    hashes = _compute_perceptual_digests(data, split)
    if (is_similar := np.isin(hashes, record.digests)).any():
        # The split rule has already judged similar images within this dataset.
        is_leaked |= is_similar & ~np.isin(hashes, _collect_digests(data))
    if is_leaked.any():
        raise MienError(
            f"{model_name} was trained on {is_leaked.sum()} of the {len(indices)} {split} images "
            f"of {source} (such as '{ids[indices[is_leaked][0]]}'), so it cannot be scored on them"
        )
    if is_paper_protocol:
        return
    groups = _index_groups(data, split)
    if known := groups.keys() & set(record.digests.tolist()):
        raise MienError(
            f"{model_name} was trained on '{groups[min(known)]}', who is in the {split} data of "
            f"{source}; rename the group if it is someone else, or ignore groups altogether with "
            "--data.protocol paper"
        )
    # A published split keeps its altered versions, or no published score could be reproduced.
    indices = indices[~data.table.get_column("is_published")[indices]]
    is_other_data = data.fingerprint != record.fingerprint
    if match_altered and is_other_data and len(indices) and len(record.embeddings):
        from mien.data.related import find_matches

        matches = indices[find_matches(data.decoded.embeddings[indices], record.embeddings)]
        if len(matches):
            raise MienError(
                f"{model_name} was trained on versions of {len(matches)} of the {len(indices)} "
                f"{split} images of {source} (such as '{ids[matches[0]]}'), and perhaps more; use "
                "data from another source, or if they only look alike, add --data.copies near"
            )


def _collect_digests(data: PreparedDataset) -> np.ndarray:
    groups = np.array(list(_index_groups(data, "train")), np.int64)
    parts = [data.get_digests("train"), _compute_perceptual_digests(data, "train"), groups]
    return np.unique(np.concatenate(parts))


def _compute_perceptual_digests(data: PreparedDataset, split: str) -> np.ndarray:
    """These often survive resizing and recompression."""
    from mien.data.duplicates import compute_perceptual_hashes

    if not len(indices := data.get_indices(split)):
        return data.get_digests(split)
    hashes = compute_perceptual_hashes(data.decoded.thumbnails[indices])
    pairs = zip(hashes, data.get_digests(split), strict=True)
    return np.array([compute_digest(value) if value else exact for value, exact in pairs], np.int64)


def _index_groups(data: PreparedDataset, split: str) -> dict[int, str]:
    names = sorted({sample.group for sample in data.get_samples(split)} - {""})
    return {compute_digest(f"group {name}".encode(errors="replace")): name for name in names}
