"""The incident folder: what waits to be written, the quota, and the locks between workers."""
