"""Sites, steps, forward hooks and the background writer. Knows no engine."""
