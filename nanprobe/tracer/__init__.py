"""Follows a worker's steps, and turns hits into incidents. It hooks no engine itself."""
