"""The functions that the package exports for reading incidents. Only some of them need torch."""
