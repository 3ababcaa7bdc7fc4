"""Work after a product that cuBLASLt or cuDNN can do before it stores the result."""
