"""The values that a request gets for the fields that it leaves out."""
