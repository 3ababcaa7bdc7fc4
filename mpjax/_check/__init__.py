"""`python -m mpjax check`: the fused kernels against float32, on the card that is here."""
