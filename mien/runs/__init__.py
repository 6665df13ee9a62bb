"""The run directory, its results and its reports."""
