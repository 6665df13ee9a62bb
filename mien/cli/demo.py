"""The `demo` command."""

from pathlib import Path

from mien.cli.console import ArgumentParser

_QUIET = "--trainer.enable_progress_bar=false"


def run_demo(parser: ArgumentParser, arguments: list[str]) -> None:
    """Run all four papers on generated, synthetic data. Nothing is downloaded."""
    parser.add_argument("--run_dir", type=Path, help="default: checkpoints/demo-<time>")
    options = parser.parse_args(arguments)

    from mien.cli.main import run_command
    from mien.data import synthetic, synthetic_pigs
    from mien.runs.directory import RunDirectory, create_run_path

    root = options.run_dir or create_run_path("demo")
    RunDirectory(root).check_empty()

    def run(*tokens: object) -> None:
        run_command(list(map(str, tokens)))

    def train(name: str, data: Path, *overrides: object) -> Path:
        options = f"--data.root={data}", f"--run_dir={root / name}"
        run("fit", f"--config=demo/{name}", *options, _QUIET, *overrides)
        return root / name

    def evaluate(run_directory: Path) -> None:
        run("test", "--ckpt_path", run_directory, _QUIET)

    print("All of this data is synthetic drawings: the scores say nothing about real images.")
    print("\nMA-LSTM: a detector of pigs, clips cut from recordings, and a model of their moods")
    detector = train("detector", synthetic_pigs.write_boxed_pigs(root / "synthetic-boxes"))
    days, clips = synthetic_pigs.write_recordings(root / "synthetic-days"), root / "synthetic-clips"
    run("prelabel", days, "--model", detector, "--count=12", "--output", root / "proposed-boxes")
    run("clips", days, "--detector", detector, "--count=48", "--output", clips)
    answer_from_spans(clips, days / "spans.csv")
    print(f"a script has scored them; to score them yourself: mien label {clips}")
    model = train("ma_lstm", clips, "--data.dataset=manifest", f"--data.detector={detector}")
    evaluate(model)
    outputs = {"output": "day0.jsonl", "annotate": "seen", "timeline": "day0.png"}
    outputs |= {"summary": "day0-summary.csv", "subjects": "subjects.csv"}
    (root / "subjects.csv").write_text("subject,region\npig0,0 0 80 120\npig1,80 0 160 120\n")
    output_options = [f"--{option}={root / name}" for option, name in outputs.items()]
    run("predict", days / "day0.mp4", "--model", model, "--bin=4", *output_options)
    print(f"a recording with its labels: {root / 'seen/day0.mp4'}")
    print(f"a row per animal and time bin: {root / 'day0-summary.csv'}")

    print("\nThe improved focal loss, on scenes")
    evaluate(train("focal", synthetic.write_artphoto(root / "synthetic-artphoto")))

    print("\nIC-GAN, on faces")
    faces = synthetic.write_fer2013(root / "synthetic-fer2013", 120)
    evaluate(train("ic_gan", faces, "--trainer.max_epochs=6"))

    print("\nCNN-SIFT-AVG: two members and their ensemble")
    members = train("cnn", faces), train("cnn_sift", faces)
    run("ensemble", *members, "--run_dir", root / "cnn_sift_avg")
    evaluate(root / "cnn_sift_avg")


def answer_from_spans(clips: Path, spans_path: Path) -> None:
    """Answer as a rater would in `mien label`, from the known labels of the synthetic pigs."""
    from mien.data.recordings.spans import read_spans
    from mien.io.answers import ANIMAL_ITEM, ANSWERS_NAME, LABEL_ITEM
    from mien.io.csv_files import read_records
    from mien.labelling.progress import RaterProgress
    from mien.labelling.questions import list_samples
    from mien.labelling.scheme import read_scheme

    spans = read_spans(spans_path)
    (clips / "scheme.yaml").write_text(f"classes: {sorted({span.label for span in spans})}\n")
    rows = {row["path"]: row for _, row in read_records(clips / "manifest.csv", ["path"])}
    items = read_scheme(clips / "scheme.yaml").items
    progress = RaterProgress("script", clips / ANSWERS_NAME, list_samples(clips), items)
    for position, question in enumerate(progress.questions):
        row = rows[question.key]
        key, left = (row["group"], float(row["start"])), float(row["source_box"].split()[0])
        candidates = (span for span in spans if (span.video.stem, span.start) == key)
        span = min(candidates, key=lambda span: abs(span.box.x1 - left) if span.box else 0)
        values = {LABEL_ITEM: span.label, ANIMAL_ITEM: span.group}.items()
        progress.save_answers([{"position": position, "item": k, "value": v} for k, v in values])
