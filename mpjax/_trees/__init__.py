"""Pure functions on pytrees: checks, casts, moves and batches."""
