"""How a pattern holds its indices."""
