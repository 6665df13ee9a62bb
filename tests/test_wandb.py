"""The real W&B client: offline, and online against a mock server on loopback."""

import gzip
import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from helpers import (
    create_fit_arguments,
    read_curve,
    read_predictions,
    read_results,
    start_command,
    wait_for_exit,
)
from wandb.proto.wandb_internal_pb2 import Record

from mien.serialization.config_file import BUNDLED_CONFIGS


class MockWandbHandler(BaseHTTPRequestHandler):
    """Records every request, and responds as the W&B API does."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.received.append((self.path, body.decode(errors="replace")))
        if self.server.outage_trigger in body:
            self.server.is_down = True
        if self.server.is_down:
            self.send_error(503)
            return
        if b"upsertBucket" in body and b"no_such_lab" in body:
            self.send_error(404, explain="entity no_such_lab not found")
            return
        run_id = json.loads(body)["variables"]["name"] if b"upsertBucket(" in body else None
        project = {"id": "1", "name": "faces", "entity": {"id": "1", "name": "lab"}}
        responses = {
            "viewer": {"id": "1", "entity": "lab", "username": "lab", "flags": "{}"},
            "upsertBucket": {"bucket": {"id": "1", "name": run_id, "project": project}},
            "model": project | {"bucket": None},
            "project": None,  # queried for the artifact type, which a new artifact lacks
            "createArtifact": {"artifact": {"id": "1", "state": "COMMITTED"}},
            "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
        }
        requested_fields = {
            name: response for name, response in responses.items() if name.encode() in body
        }
        response_body = json.dumps({"data": requested_fields}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(response_body)))
        self.end_headers()
        self.wfile.write(response_body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """A mock W&B server, with the environment logged in to it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockWandbHandler) as http_server:
        http_server.received, http_server.is_down = [], False
        http_server.outage_trigger = b"\0never"
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{http_server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_MODE", "online")
        yield http_server
        http_server.shutdown()


def read_records(path):
    """A .wandb file is a LevelDB log: 32 KiB blocks of fragments, each with a 7-byte header."""
    content, offset, pending = path.read_bytes(), 7, b""
    while offset < len(content):
        if (remaining_bytes := -offset % 32768) < 7:
            offset += remaining_bytes
        length, fragment_type = (
            int.from_bytes(content[offset + 4 : offset + 6], "little"),
            content[offset + 6],
        )
        pending += content[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if fragment_type in (1, 4):  # a complete record, or its last fragment
            yield Record.FromString(pending)
            pending = b""


def parse_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_nothing_is_sent_without_the_wandb_option_even_with_a_login(fer, tmp_path, server):
    wait_for_exit(start_command(*create_fit_arguments(fer, tmp_path / "run")))
    assert not server.received and not list(tmp_path.glob("**/wandb*"))


def test_offline_records_config_curves_and_scores_in_one_run(fer, tmp_path, server):
    run = tmp_path / "run"
    wait_for_exit(
        start_command(
            *create_fit_arguments(fer, run, "--wandb", "offline", "--wandb_project", "faces")
        )
    )
    wait_for_exit(start_command("fit", "--resume", run, "--trainer.max_epochs", 3))
    wait_for_exit(start_command("test", "--ckpt_path", run / "best.ckpt"))
    records = [
        record
        for path in sorted(run.glob("wandb/offline-*/*.wandb"))
        for record in read_records(path)
    ]
    starts = [record.run for record in records if record.HasField("run")]
    assert len(starts) == 3 and len({(start.run_id, start.project) for start in starts}) == 1
    assert (
        starts[0].project == "faces"
        and parse_items(starts[0].config.update)["model"]["lr"] == 0.002
    )
    history = [parse_items(record.history.item) for record in records if record.HasField("history")]
    losses = [row["val_loss"] for row in history if "val_loss" in row]
    assert losses == pytest.approx(read_curve(run, "val_loss"), rel=1e-5)
    summary = parse_items(item for record in records for item in record.summary.update)
    for split in ("val", "test"):
        assert summary[f"{split}/accuracy"] == read_results(run)[split]["accuracy"]
    assert not server.received


def read_logged_table(run, name):
    [path] = run.glob(f"wandb/offline-*/files/media/table/{name}_*.json")
    stored = json.loads(path.read_text())
    return [dict(zip(stored["columns"], row, strict=True)) for row in stored["data"]]


def test_study_runs_are_grouped_and_log_tables_but_no_images(faces, tmp_path, server):
    (study_path := tmp_path / "study.yaml").write_text("base: demo/cnn\nvariants: {a: , b: }")
    output_directory, data_options = (
        tmp_path / "pigs",
        ("--data.root", faces, "--data.dataset", "manifest"),
    )
    options = ("--folds", 2, "--trainer.max_epochs", 1, "--wandb", "offline")
    wait_for_exit(
        start_command("study", study_path, "--run_dir", output_directory, *data_options, *options)
    )
    labels_by_run, metric_names = {}, set()
    for path in output_directory.glob("**/offline-*/*.wandb"):
        records = list(read_records(path))
        start = next(record.run for record in records if record.HasField("run"))
        labels_by_run[start.display_name] = start.run_group, start.job_type, *start.tags
        summary = parse_items(item for record in records for item in record.summary.update)
        metric_names.add(
            frozenset(
                name.partition(".")[0] for name in summary if name.startswith(("val/", "test/"))
            )
        )
    assert labels_by_run == {
        f"pigs/{variant}/seed_0{suffix}": ("pigs", variant, "fold" if suffix else "pooled")
        for variant in "ab"
        for suffix in ("", "/fold_0", "/fold_1")
    }
    assert len(metric_names) == 1 and "test/macro_f1" in metric_names.pop()
    run = output_directory / "b/seed_0"
    logged_rows = [
        (row["id"], row["predicted"]) for row in read_logged_table(run, "test/predictions")
    ]
    assert logged_rows == [
        (row["id"], row["predicted"]) for row in read_predictions(run, "test")[0]
    ]
    counts = [row["nPredictions"] for row in read_logged_table(run, "test/confusion_table")]
    assert counts == [count for row in read_results(run)["test"]["confusion"] for count in row]
    assert not server.received and b"media/images" not in read_offline_logs(output_directory)


def read_offline_logs(directory):
    return b"".join(path.read_bytes() for path in directory.glob("**/offline-*/*.wandb"))


def test_images_are_logged_on_request(fer, tmp_path, server):
    wait_for_exit(
        start_command(
            *create_fit_arguments(fer, tmp_path / "run", "--wandb", "offline", "--wandb_pictures")
        )
    )
    assert b"media/images" in read_offline_logs(tmp_path)


def test_sweep_command_reports_its_metric_to_the_agent_run(fer, tmp_path, server):
    sweep = yaml.safe_load((BUNDLED_CONFIGS / "wandb/sweep.yaml").read_text())
    parameters = {
        key: spec.get("min") or spec["values"][0] for key, spec in sweep["parameters"].items()
    }
    options = [f"--{key}={value}" for key, value in parameters.items()]
    macros = {"${envvar:MIEN_DATA}": [fer], "${args}": options}
    command = [
        argument for token in sweep["command"][1:] for argument in macros.get(token, [token])
    ]
    small_run_options = ("--model.widths=[4,4,4]", "--model.hidden=8", "--trainer.max_epochs=1")
    agent_environment = {"WANDB_SWEEP_ID": "sweep7", "WANDB_RUN_ID": "run7"}
    wait_for_exit(start_command(*command, *small_run_options, env=agent_environment, cwd=tmp_path))
    payload = "".join(path + body for path, body in server.received)
    expected = ("sweep7", "run7", sweep["metric"]["name"])
    assert [name for name in expected if name not in payload] == []


def test_online_mode_uploads_only_with_an_explicit_option(fer, tmp_path, server):
    run = tmp_path / "run"
    wait_for_exit(
        start_command(
            *create_fit_arguments(fer, run, "--wandb", "online", "--wandb_project", "faces")
        )
    )
    payload = "".join(body for _, body in server.received)
    assert all(name in payload for name in ("codebook_size", "train_loss", "val/macro_f1"))
    server.received.clear()
    wait_for_exit(start_command("test", "--ckpt_path", run))
    assert not server.received
    wait_for_exit(start_command("test", "--ckpt_path", run, "--wandb", "online"))
    payload = "".join(body for _, body in server.received)
    assert (
        "test/accuracy" in payload and json.loads((run / "wandb.json").read_text())["id"] in payload
    )


def test_online_without_a_login_stops_before_training(fer, tmp_path, server, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    _, stderr = wait_for_exit(
        start_command(*create_fit_arguments(fer, tmp_path / "run", "--wandb", "online")), 1
    )
    assert stderr.splitlines()[-1].startswith("mien: --wandb online") and "Traceback" not in stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("outage_trigger", "devices"), [(b"", 1), (b"train_loss", 2)], ids=["at_start", "in_training"]
)
def test_outage_prints_a_working_sync_command(fer, tmp_path, server, outage_trigger, devices):
    server.outage_trigger, run = outage_trigger, tmp_path / "run"
    command = create_fit_arguments(fer, run, "--wandb", "online", "--trainer.devices", devices)
    timeouts = {"WANDB_INIT_TIMEOUT": "3" if devices == 1 else "30", "WANDB_FINISH_TIMEOUT": "2"}
    _, stderr = wait_for_exit(start_command(*command, env=timeouts))
    assert read_results(run)["val"]["n"] == 35
    [sync_arguments] = re.findall(r"`wandb (sync --.*)`", stderr)
    server.is_down, server.outage_trigger = False, b"\0never"
    server.received.clear()
    sync_command = [sys.executable, "-m", "wandb", *sync_arguments.split()]
    subprocess.run(sync_command, cwd=tmp_path, check=True, timeout=99)
    assert "val/macro_f1" in "".join(body for _, body in server.received)


@pytest.mark.parametrize("command", ["fit", "crossval"])
def test_unknown_entity_leaves_no_files(faces, tmp_path, server, command):
    arguments = create_fit_arguments(
        faces, run := tmp_path / "runs/first", "--data.dataset", "manifest"
    )
    arguments = [command, *arguments[1:], *["--folds=2"] * (command == "crossval")]
    arguments += ["--wandb", "online", "--wandb_entity"]
    _, stderr = wait_for_exit(start_command(*arguments, "no_such_lab"), 1)
    assert "Traceback" not in stderr and not run.parent.exists()
    wait_for_exit(start_command(*arguments, "lab"))
    assert {json.loads(path.read_text())["entity"] for path in run.rglob("wandb.json")} == {"lab"}
