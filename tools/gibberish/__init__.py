"""Makes gibberish as faults do, and fits and measures the rule by which `check` notices it."""
