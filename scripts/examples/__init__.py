"""Whole programs that use the package."""
