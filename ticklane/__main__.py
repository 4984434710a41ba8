"""`python -m ticklane`."""

import sys

from ticklane.cli import main

# The working folder may hold a user's own store.py, live.py or feeds.py.
sys.path.append(sys.path.pop(0))
main(prog_name="ticklane")
