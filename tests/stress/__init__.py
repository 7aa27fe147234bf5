"""Long runs of tiny jobs and servers, started by hand: `python -m tests.stress.NAME`."""
