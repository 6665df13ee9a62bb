"""The `audit` command."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mien.cli.console import ArgumentParser
from mien.errors import check_option, format_names
from mien.io.files import check_output_path

_EXAMPLE_COUNT = 3
_DESCRIPTIONS = {
    "unreadable": "unreadable files",
    "blank": "blank images",
    "duplicate_groups": "groups of identical images",
    "conflicting_groups": "of those with conflicting labels",
    "near_duplicate_groups": "groups of near duplicates",
    "near_conflicting_groups": "of those with conflicting labels",
    "inferred_groups": "inferred groups of related images",
    "crossing_groups": "people or animals in two splits",
}


def run_audit(parser: ArgumentParser, arguments: list[str]) -> None:
    """Find duplicates, leaks, conflicting labels and bad files in a dataset."""
    parser.add_flag("--json", "print everything as JSON")
    add = parser.add_argument
    add("--output", type=Path, metavar="F.html", help="show the groups as thumbnails")
    parser.add_flag("--overwrite", "replace --output if it exists")
    options, overrides = parser.parse_with_settings(arguments)
    if output := options.output:
        is_html = output.suffix.lower() == ".html"
        check_option(is_html, "--output", "a file that ends in .html", output)
        check_output_path(output, overwrite=options.overwrite)

    from mien.training.api import audit_config

    findings = audit_config(options.config, overrides, output)
    print(json.dumps(findings, indent=1) if options.json else "\n".join(_format_findings(findings)))


def _format_findings(findings: dict[str, Any]) -> Iterator[str]:
    from mien.runs.tables import format_agreement

    count, classes = findings["groups"], findings["classes"]
    subjects = f"{count} people or animals" if count else "no people or animals named"
    yield f"{findings['source']}: {findings['n']} samples, {subjects}\n"
    width, total = max(map(len, classes)), sum(sum(row.values()) for row in classes.values()) or 1
    yield f"{'':{width}}  train    val   test  total"
    for name, row in classes.items():
        cells = "".join(f"{count:7}" for count in row.values())
        yield f"{name:{width}}{cells}{sum(row.values()) / total:7.1%}"
    for name, row in findings["targets"].items():
        summary = "{n} values from {min:g} to {max:g}, mean {mean:.3g}; {missing} missing"
        yield f"{name}: {summary.format(**row)}"
    yield from format_agreement(findings["raters"])
    yield from _format_boxes(findings["boxes"]) if findings["boxes"] else ()
    yield ""
    for key, description in _DESCRIPTIONS.items():
        yield f"{findings[key]:7} {description}"
        examples = findings["details"][key]
        for example in list(examples)[:_EXAMPLE_COUNT]:
            detail = f": {_format_ids(examples[example])}" if isinstance(examples, dict) else ""
            yield f"{'':10}{_format_ids(example)}{detail}"
    for split in ("val", "test"):
        yield (
            f"{findings['leaked'][split]:7} {split} images identical to a training image, "
            f"{findings['near_leaked'][split]} more with a near duplicate there, "
            f"and {findings['related_leaked'][split]} more with a related image"
        )
    yield f"{findings['test_copies_in_val']:7} test images with a duplicate in val\n"
    if findings["split_refused"]:
        yield f"This data cannot be split: {findings['split_refused']}"
    else:
        protocol, count = findings["protocol"], findings["left_out"]
        yield f"The {protocol} protocol leaves {count} duplicates out of training."
    yield "--json lists every sample behind these counts."


def _format_boxes(boxes: dict[str, Any]) -> Iterator[str]:
    yield "\n{n:7} boxes, at most {most_per_image} in an image; {ignored} ignored".format(**boxes)
    yield f"{boxes['empty_images']:7} images with no box"
    yield f"{boxes['model_labelled_images']:7} images with model-labelled boxes"
    for key, condition in (("sizes", ""), ("scaled_sizes", f" at data.size {boxes['data_size']}")):
        yield "{:8}sizes{}: {} to {} pixels".format("", condition, *boxes[key][::2]) + (
            f", median {boxes[key][1]}"
        )
    yield "{too_small:7} boxes are then under data.smallest, {smallest} pixels".format(**boxes)
    if boxes["too_small"]:
        yield f"{'':10}{_format_ids(boxes['too_small_images'])}"
    if size := boxes["sufficient_size"]:
        yield f"{'':10}downscaling stops causing that at data.size {size} (the limit is 1024)"


def _format_ids(ids: str | list[str]) -> str:
    return ids if isinstance(ids, str) else format_names(ids, 4)
