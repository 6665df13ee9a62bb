"""Setting up the processes that mien starts."""

import logging
import os
import threading
from multiprocessing import parent_process, set_forkserver_preload


def preload_worker_modules() -> None:
    """Import slow modules once in the fork server, instead of once in each DataLoader worker."""
    set_forkserver_preload(["mien.data.patches", "albumentations", "torch.utils.data"])


def enable_log_messages() -> None:
    """Print mien's progress messages to stderr. Call this once, in a process that mien owns."""
    logging.getLogger("mien").setLevel(logging.INFO)
    logging.getLogger("mien").addHandler(logging.StreamHandler())


def exit_with_parent(_worker_id: int = 0) -> None:
    """Start a thread that terminates this worker process when its parent exits.

    Under a fork server, torch's watchdog does not detect a killed parent.

    Args:
        _worker_id: Unused. DataLoader passes it to its `worker_init_fn`.
    """

    def wait_for_parent() -> None:
        parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
