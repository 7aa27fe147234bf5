"""What every worker process needs: users' code, rendezvous and its hardware."""
