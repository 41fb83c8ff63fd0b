"""`tandem doctor`."""
