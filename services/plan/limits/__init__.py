"""A cluster's nodes and a model's shape limit how a job can be laid out."""
