"""The fused attention kernels."""
