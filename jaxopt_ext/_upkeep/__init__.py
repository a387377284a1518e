"""What is done to a state between steps: settling, resizing and resetting rows."""
