"""Runs the `mien` command from a checkout."""

from mien.cli.main import main

if __name__ == "__main__":
    main()
