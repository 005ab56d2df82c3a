"""What every engine's hooks share."""
