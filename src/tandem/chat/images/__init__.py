"""Fetches, decodes and caches the images of requests."""
