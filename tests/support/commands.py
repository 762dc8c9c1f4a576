"""The command line that starts a sweep."""

import sys

COMMAND = [sys.executable, "-m", "infersweep", "-m"]
