"""The disk cache: a tier under the prefix cache that survives a restart of the workers or of the server."""
