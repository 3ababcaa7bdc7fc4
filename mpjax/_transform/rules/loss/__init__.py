"""A vocabulary projection into a loss: recognising it, and running it in chunks."""
