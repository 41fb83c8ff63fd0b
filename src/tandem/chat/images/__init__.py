"""From an image's URL to its pixels."""
