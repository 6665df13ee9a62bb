"""IC-GAN's mixed dataset: faces from several sources, for a high intra-class variance."""

from dataclasses import asdict
from typing import Any

from mien.data.mix_splits import MixSplitRule
from mien.data.source import DataSource
from mien.data.source_types import MixedSource
from mien.datamodules.base import ImageDataModule
from mien.errors import MienError, check_option
from mien.io.images import Preprocessing

# With Any, jsonargparse would parse text such as 010 as YAML a second time.
OptionValue = str | int | bool | dict[Any, Any] | None


class IntraClassDataModule(ImageDataModule):
    """Several datasets with their labels mapped onto one list of classes."""

    def __init__(
        self,
        size: int = 256,
        grey: bool = False,
        sources: dict[Any, dict[str, OptionValue] | None] | None = None,
        labels: dict[Any, OptionValue] | None = None,
        cap: int | None = None,
        hold_out: str | None = None,
        unseen: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Without `sources`, `root` is the only source. `kwargs` are those of `ImageDataModule`.

        Args:
            size: The image size in pixels.
            grey: Whether to convert to grayscale.
            sources: By name, each source's path below `root`, dataset, labels, cap, match,
                group_pattern, own_people and crop. A source that is null is excluded.
            labels: The class that each label of a source maps to, or null to exclude it.
            cap: The maximum number of images from a source.
            hold_out: A source that is used only for testing.
            unseen: A class that is used only for testing, for the anomaly score to detect.
        """
        super().__init__(Preprocessing(size, grey), **kwargs)

    def create_source(self, **fields: Any) -> DataSource:
        if type(self).read_samples is not ImageDataModule.read_samples:
            raise MienError(
                f"{type(self).__name__}.read_samples: a mix has one reader per source; register "
                "the reader with mien.register_dataset and name it in data.sources"
            )
        options = self.hparams
        entries, hold_out = (options["sources"] or {}).items(), options["hold_out"]
        sources = {str(name): source for name, source in entries if source is not None}
        if self.layout.task:  # targets are no classes, so `labels` and `cap` do not apply
            check_option(not sources, "data.sources", f"null for {self.task.name}", list(sources))
            return DataSource(**fields)
        is_valid = hold_out is None or (hold_out in sources and len(sources) > 1)
        check_option(is_valid, "data.hold_out", "one of two or more data.sources", hold_out)
        if sources:
            fields["rule"] = MixSplitRule(**asdict(fields["rule"]), hold_out=hold_out)
        return MixedSource(
            **fields,
            shared_options={key: options[key] for key in ("labels", "cap", "group_pattern")},
            source_options=sources or {"": {"dataset": self.dataset}},
            excluded_classes=self.exclude,
            layout=self.layout,
            crops_all_sources=self.detector not in ("auto", "none"),
            unseen_class=options["unseen"],
        )
