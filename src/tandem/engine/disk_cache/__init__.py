"""The prefix cache's tier on disk, which outlasts the workers and the server."""
