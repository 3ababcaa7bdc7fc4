"""The flat program, and ways to read it."""
