"""Benchmarks of mpjax. Run them from the root of the repository."""
