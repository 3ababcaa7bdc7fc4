"""The named rules that decide precision and rewrite a graph."""
