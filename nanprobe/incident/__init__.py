"""The incident format, where capture and analysis meet. docs/format.md specifies it."""
