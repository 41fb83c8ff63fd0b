"""`tandem report`, and the records that servers save for it."""
