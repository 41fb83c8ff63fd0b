"""The parts of compile_battlemage.py."""
