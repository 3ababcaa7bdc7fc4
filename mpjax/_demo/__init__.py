"""`python -m mpjax`: one float32 transformer, trained under several policies."""
