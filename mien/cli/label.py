"""The `label` command."""

import logging
import secrets
import shlex
import shutil
import socket
from pathlib import Path

from mien.cli.console import ArgumentParser
from mien.errors import MienError, check_option

_SCHEME_NAME = "scheme.yaml"


def run_label(parser: ArgumentParser, arguments: list[str]) -> None:
    """Score clips or images in a local web page, or review proposed boxes."""
    add = parser.add_argument
    add("directory", type=Path, metavar="DIR", help="clips or images; answers.csv is written there")
    add("--scheme", help=f"a YAML file, pig_emotions or grimace; default: DIR/{_SCHEME_NAME}")
    parser.add_flag("--review", "accept or reject the boxes that `mien prelabel` wrote to DIR")
    add("--port", type=int, default=0, help="on 127.0.0.1; default: any free one")
    options = parser.parse_args(arguments)
    check_option(0 <= options.port < 2**16, "--port", "from 0 to 65535", options.port)
    directory, stored_path = options.directory, options.directory / _SCHEME_NAME
    if not directory.is_dir():
        raise MienError(f"{directory}: no such directory")
    if options.review == bool(options.scheme or (stored_path.exists() and not options.review)):
        parser.error("give either --scheme, such as pig_emotions or grimace, or --review")

    from werkzeug.serving import make_server

    from mien.labelling import questions, server
    from mien.labelling.scheme import BUNDLED_SCHEMES, read_scheme

    token, fit_options = secrets.token_urlsafe(16), ["--data.root", str(directory)]
    if options.review:
        proposals = questions.list_proposals(directory)
        app = server.create_app(directory, proposals, [server.REVIEW_ITEM], token)
    else:
        path = Path(options.scheme or stored_path)
        path = path if path.is_file() else BUNDLED_SCHEMES.get(options.scheme, path)
        scheme = read_scheme(path)
        app = server.create_app(directory, questions.list_samples(directory), scheme.items, token)
        if not stored_path.exists():
            shutil.copyfile(path, stored_path)
        fit_options += ["--data.dataset", "manifest"]
        if scheme.task != "classification":
            targets = ",".join(item.name for item in scheme.items)
            fit_options += ["--data.task", scheme.task, "--data.targets", f"[{targets}]"]
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # its request log would show the token
    with socket.create_server(("127.0.0.1", options.port)) as listener:
        port = listener.getsockname()[1]
        print(f"Open http://127.0.0.1:{port}/{token}/")
        print(f"Ctrl-C stops it. Then train with: {shlex.join(fit_options)}", flush=True)
        make_server("127.0.0.1", port, app, threaded=True, fd=listener.fileno()).serve_forever()
