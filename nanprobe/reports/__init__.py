"""Presents results to people and to programs."""
