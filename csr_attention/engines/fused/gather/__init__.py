"""The `gather` engine."""
