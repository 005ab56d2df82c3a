"""The writer thread: from a hit to a snapshot, a cause and a record."""
