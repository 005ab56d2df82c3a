"""What the releases before 0.35 need instead. Each file's docstring names its releases."""
