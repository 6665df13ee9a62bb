"""The datasets that `data.dataset` can name."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mien.data.readers import affectnet, artphoto, ckplus, fer2013, ferplus, fi, iaps, jaffe, rafdb
from mien.data.readers.class_directories import IMAGES, SampleKind, read_class_directories
from mien.data.readers.layout import DEFAULT_LAYOUT, Layout
from mien.data.readers.manifest import read_manifest
from mien.data.readers.multipie import read_multipie
from mien.data.readers.path_metadata import add_path_metadata, check_unused_directories
from mien.data.readers.sidecar import add_manifest_metadata
from mien.data.table import SampleTable
from mien.errors import MienError, check_option

Reader = Callable[[Path], SampleTable]

USER_LAYOUTS = ("folder", "manifest")
READERS: dict[str, Reader] = {
    "fer2013": fer2013.read_fer2013,
    "ferplus": ferplus.read_ferplus,
    "ckplus": ckplus.read_ckplus,
    "jaffe": jaffe.read_jaffe,
    "multipie": read_multipie,
    "rafdb": rafdb.read_rafdb,
    "affectnet": affectnet.read_affectnet,
    "fi": fi.read_fi,
    "lddefc": fi.read_fi,
    "artphoto": artphoto.read_artphoto,
    "iaps": iaps.read_iaps,
}
USER_READERS: dict[str, Reader] = {}


def register_dataset[R: Reader](reader: R, name: str | None = None) -> R:
    """Let `data.dataset` name a reader of yours. It also works as a decorator.

    Args:
        reader: A function from `data.root` to a `SampleTable`.
        name: The value of `data.dataset`; by default `reader.__name__` without a prefix `read_`.

    Returns:
        `reader`.

    Raises:
        MienError: If a built-in dataset has that name.
    """
    name = name or reader.__name__.removeprefix("read_")
    if name in (*USER_LAYOUTS, *READERS):
        raise MienError(f"register_dataset: '{name}' is a built-in dataset; choose another name")
    USER_READERS[name] = reader
    return reader


def read_table(
    dataset: str, root: Path, layout: Layout = DEFAULT_LAYOUT, kind: SampleKind = IMAGES
) -> SampleTable:
    """List a dataset's samples.

    Args:
        dataset: The reader's name.
        root: The dataset's file or directory.
        layout: Where a user's own files state their labels, subjects and splits.
        kind: Whether those files are images or clips.

    Returns:
        The samples.

    Raises:
        MienError: If `dataset` is unknown, or the files do not have its layout.
    """
    names = [*USER_LAYOUTS, *READERS, *USER_READERS]
    expected = f"one of {', '.join(names)}, or a name that --allow_import registers"
    check_option(dataset in names, "data.dataset", expected, dataset)
    if dataset == "manifest":
        table = add_path_metadata(read_manifest(root, kind, layout), layout)
        check_unused_directories(table, layout)
        return table
    if dataset == "folder":
        table = read_class_directories(root, kind, layout)
        table = add_manifest_metadata(table, root, kind, layout) if layout.detect else table
        return add_path_metadata(table, layout)
    if dataset in USER_READERS:
        return check_user_table(USER_READERS[dataset](root), f"data.dataset {dataset}")
    table = READERS[dataset](root)
    if table.is_official:
        table = replace(table, samples=[item._replace(is_published=True) for item in table.samples])
    return replace(table, framing="tight") if dataset in ("fer2013", "ferplus") else table


def check_user_table(table: SampleTable, reader_name: str) -> SampleTable:
    """Validate the result of a user's reader.

    Args:
        table: The result.
        reader_name: The reader's name in error messages.

    Returns:
        The table, with its class names marked as the user's.

    Raises:
        MienError: If a field has a wrong type or value, or an id is repeated.
    """
    is_table = isinstance(table, SampleTable)
    check_option(is_table, f"the result of {reader_name}", "a SampleTable", type(table))
    ids = set()
    for sample in table.samples:
        prefix = f"{reader_name}: sample {sample.id!r}:"
        for name in ("id", "label", "group"):
            value = getattr(sample, name)
            check_option(isinstance(value, str), f"{prefix} {name}", "a str", repr(value))
        is_image = isinstance(sample.image, Path) or getattr(sample.image, "dtype", "") == "uint8"
        check_option(is_image, f"{prefix} image", "a Path or a uint8 array", type(sample.image))
        is_split = sample.split in ("", "train", "val", "test")
        check_option(is_split, f"{prefix} split", "train, val, test or empty", sample.split)
        check_option(sample.id not in ids, f"{prefix} id", "unique", "repeated")
        ids.add(sample.id)
    return replace(table, has_user_classes=True)
