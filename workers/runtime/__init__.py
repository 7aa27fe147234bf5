"""Every worker process uses these helpers, for users' code, rendezvous and its hardware."""
