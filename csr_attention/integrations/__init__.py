"""Attention over a pattern inside other libraries. Each subpackage needs its library, so import it by name."""
