"""Tandem: an inference server for hybrid DeltaNet and attention models across several GPUs."""

__version__ = "0.1.0"
