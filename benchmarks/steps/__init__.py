"""Whole training steps: mpjax beside float32, casting and hand tuning. See `python -m benchmarks.steps --help`."""
