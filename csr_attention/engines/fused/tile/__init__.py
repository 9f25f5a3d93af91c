"""The `tile` engine: its planner, and a back end for each generation of tensor cores."""
