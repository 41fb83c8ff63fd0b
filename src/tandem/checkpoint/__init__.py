"""What is in a model's files. Reads headers, never weights."""
