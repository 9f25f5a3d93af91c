"""The parts of sweep_transformers.py."""
