"""Training: the loss scale, the state that carries it, and the guarded step."""
