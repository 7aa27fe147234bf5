"""All that is decided before a cluster starts: data, models, layout and memory."""
