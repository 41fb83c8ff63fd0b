"""Writes results as JSON, Markdown and HTML that are safe to share, and reads them back."""
