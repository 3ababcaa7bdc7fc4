"""Reports on what the transform decides, and on how far it moves the numbers."""
