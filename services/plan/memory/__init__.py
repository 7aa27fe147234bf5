"""Memory is planned, so that a job needs no tuning."""
