"""What users do to a state between steps: settle it, migrate it, resize it and reset its rows."""
