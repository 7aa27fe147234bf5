"""This package starts Ray clusters, joins them and submits jobs to them."""
