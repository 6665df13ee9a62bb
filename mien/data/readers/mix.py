"""Several datasets as one table, with their labels mapped to one list of classes."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, fields, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, Self

import numpy as np

from mien.data.readers.layout import Layout
from mien.data.readers.registry import read_table
from mien.data.table import Sample, SampleTable
from mien.data.vocabulary import EMOTIONS
from mien.errors import MienError, check_option, format_names


@dataclass(frozen=True)
class MixSource:
    """One dataset in a mix: an entry of `data.sources`.

    Attributes:
        name: The key in `data.sources`, or "" if the option is not set.
        path: The dataset's path, relative to `data.root`.
        dataset: The reader's name.
        labels: The class of each normalized label. None excludes that label's images.
        cap: The maximum number of samples.
        match: A regular expression that selects samples by id.
        group_pattern: A regular expression whose first group extracts the subject from an id.
        own_people: Whether the subject names are local to this source.
        crop: Whether to crop the faces with the detector. None decides by the dataset's framing.
    """

    name: str
    path: str = ""
    dataset: str = "folder"
    labels: dict[str, str | None] = field(default_factory=dict)
    cap: int | None = None
    match: str | None = None
    group_pattern: str | None = None
    own_people: bool = False
    crop: bool | None = None

    @classmethod
    def parse(cls, name: str, defaults: dict[str, Any], overrides: dict[str, Any]) -> Self:
        """Create a source from config values.

        Args:
            name: The source's name.
            defaults: The settings that all sources share.
            overrides: This source's settings. They take precedence, and `labels` is merged.

        Returns:
            The validated source.

        Raises:
            MienError: If a setting is unknown or invalid.
        """
        prefix = f"data.sources.{name}" if name else "data"
        keys = [source_field.name for source_field in fields(cls)][1:]
        if unknown := [key for key in overrides if key not in keys]:
            raise MienError(f"{prefix}: has no setting '{unknown[0]}', only {', '.join(keys)}")
        settings: dict[str, Any] = {"path": name, **defaults}
        for key, value in overrides.items():
            if value is not None or key in defaults:
                settings[key] = value
        labels = _parse_label_map(defaults.get("labels") or {}, f"{prefix}.labels")
        labels |= _parse_label_map(overrides.get("labels") or {}, f"{prefix}.labels")
        identity_map = {_normalize_label(target): target for target in labels.values() if target}
        settings["labels"] = identity_map | labels
        if (cap := settings.get("cap")) is not None:
            check_option(type(cap) is int and cap > 0, f"{prefix}.cap", "at least 1", cap)
        for key in ("own_people", "crop"):
            value = settings.get(key)
            check_option(value in (None, True, False), f"{prefix}.{key}", "true or false", value)
        for key in filter(settings.get, ("path", "dataset", "match", "group_pattern")):
            settings[key] = str(settings[key])
        return cls(name, **settings)

    @property
    def classes(self) -> set[str]:
        """The classes that `labels` maps to."""
        return set(filter(None, self.labels.values()))

    def read(self, root: Path, exclude: set[str], crop_all: bool, layout: Layout) -> SampleTable:
        """Read the dataset, then filter, relabel and subsample it.

        Args:
            root: The directory that `path` is relative to.
            exclude: The classes to drop, after mapping.
            crop_all: Whether to crop the faces if the dataset's framing is unknown.
            layout: The layout options for a user's dataset.

        Returns:
            The samples, with `name` as the prefix of their ids.

        Raises:
            MienError: If the dataset is missing or invalid, or has a label that `labels` omits.
        """
        if not (path := root / Path(self.path.replace("\\", "/")).expanduser()).exists():
            raise MienError(
                f"{path}: no such file or directory (data.sources.{self.name}.path); "
                "for data that is not this mix, add --data.sources null"
            )
        table = read_table(self.dataset, path, replace(layout, needs_groups=not self.group_pattern))
        table = table.assign_groups(self.group_pattern) if self.group_pattern else table
        samples = [sample for sample in self._filter_by_id(table.samples) if sample.label]
        labels = sorted({sample.label for sample in samples}) if self.labels else []
        if unmapped := [label for label in labels if _normalize_label(label) not in self.labels]:
            raise MienError(
                f"{table.source}: data.labels does not mention {format_names(unmapped)}; "
                "map each to a class, or to null to exclude it"
            )
        default_crop = table.framing == "loose" or (crop_all and not table.framing)
        needs_crop = default_crop if self.crop is None else self.crop
        samples = [self._map_sample(sample, needs_crop) for sample in samples]
        samples = [sample for sample in samples if sample.label and sample.label not in exclude]
        selected = _limit_samples(samples, self.cap)
        table = replace(table, samples=selected, framing="loose" if needs_crop else "tight")
        return replace(table, is_official=False) if len(selected) < len(samples) else table

    def _filter_by_id(self, samples: list[Sample]) -> list[Sample]:
        try:
            pattern = re.compile(self.match or "")
        except re.error as error:
            raise MienError(f"data.sources.{self.name}.match is not valid: {error}") from error
        if not (matches := [sample for sample in samples if pattern.search(sample.id)]):
            raise MienError(f"data.sources.{self.name}.match finds no id such as {samples[0].id}")
        return matches

    def _map_label(self, label: str) -> str:
        return (self.labels.get(_normalize_label(label)) or "") if self.labels else label

    def _map_sample(self, sample: Sample, needs_crop: bool) -> Sample:
        votes: Counter[str] = Counter()
        for label, count in (sample.votes or {}).items():
            votes[self._map_label(label)] += count
        prefix = f"{self.name}/" if self.name else ""
        return sample._replace(
            id=prefix + sample.id,
            label=self._map_label(sample.label),
            group=prefix + sample.group if self.own_people and sample.group else sample.group,
            votes=dict(votes) or None,
            source=self.name,
            is_cropped=not needs_crop,
        )


def read_mix(
    root: Path, sources: list[MixSource], exclude: list[str], crop_all: bool, layout: Layout
) -> SampleTable:
    """Read several datasets into one table.

    Args:
        root: The directory that the sources' paths are relative to.
        sources: The datasets.
        exclude: The classes to drop, after mapping.
        crop_all: Whether to also crop the faces of the sources whose framing is unknown.
        layout: The layout options for a user's datasets.

    Returns:
        The samples of all sources, in order.

    Raises:
        MienError: If a source cannot be read.
    """
    tables = [source.read(root, set(exclude), crop_all, layout) for source in sources]
    return SampleTable(
        root,
        [sample for table in tables for sample in table.samples],
        is_official=all(table.is_official for table in tables if table.samples[0].split),
        has_user_classes=True,
        framing="loose" if any(table.framing == "loose" for table in tables) else "tight",
    )


def _normalize_label(label: object) -> str:
    """Return the label map key, so that `happiness` also matches a directory named `Happy`."""
    return EMOTIONS.get(name := str(label).strip().lower(), name)


def _parse_label_map(label_map: Any, option: str) -> dict[str, str | None]:
    check_option(isinstance(label_map, dict), option, "a map of labels to classes", label_map)
    labels = {}
    for label, target in label_map.items():
        is_name = type(target) in (str, int) and str(target).strip().lower() not in ("none", "")
        check_option(is_name or target is None, f"{option}.{label}", "a class or null", target)
        labels[_normalize_label(label)] = None if target is None else str(target)
    return labels


def _limit_samples(samples: list[Sample], max_count: int | None) -> list[Sample]:
    """Subsample each split in proportion, and its classes round-robin to preserve rare ones."""
    if max_count is None or max_count >= len(samples):
        return samples
    indices: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index in np.random.RandomState(0).permutation(len(samples)).tolist():
        indices[samples[index].split][samples[index].label].append(index)
    ranks: dict[int, float] = {}
    for by_class in indices.values():
        order = [index for index in chain(*zip_longest(*by_class.values())) if index is not None]
        ranks |= {index: position / len(order) for position, index in enumerate(order)}
    return [samples[index] for index in sorted(sorted(ranks, key=ranks.__getitem__)[:max_count])]
