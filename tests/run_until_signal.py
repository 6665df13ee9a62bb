"""Usage: run_until_signal.py MODULE FUNCTION CALL_NUMBER SIGNAL MIEN_ARGUMENT..."""

import itertools
import os
import pkgutil
import sys

from mien.cli.main import main

owner, name, call_number, signal_number = sys.argv[1:5]
original, calls = getattr(pkgutil.resolve_name(owner), name), itertools.count(1)


def signal_then_call(*arguments):
    if next(calls) == int(call_number):
        os.kill(os.getpid(), int(signal_number))
    return original(*arguments)


setattr(pkgutil.resolve_name(owner), name, signal_then_call)
del sys.argv[1:5]
main()
