"""Attention: recognising it, and running it with cuDNN or in blocks."""
