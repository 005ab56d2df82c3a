"""The read-back thread: from each step's ledger to hits and early warnings. It uses no disk."""
