"""What is known about a graph's values: where they come from, and where they go."""
