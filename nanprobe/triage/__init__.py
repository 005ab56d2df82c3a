"""Analysis across incidents."""
