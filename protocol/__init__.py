"""What Paceline's parts say to each other: the job spec, messages, batches and stored records."""
