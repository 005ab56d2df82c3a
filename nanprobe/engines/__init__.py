"""All knowledge of a running engine lives here."""
