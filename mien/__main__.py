"""Runs the `mien` command as `python -m mien`."""

from mien.cli.main import main

if __name__ == "__main__":
    main()
