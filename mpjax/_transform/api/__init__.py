"""The public transformations, and the handling of their arguments."""
