"""What is done to a state between steps: settling, migrating, resizing and resetting rows."""
