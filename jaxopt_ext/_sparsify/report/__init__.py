"""Finds the work on whole tables that the rewrite left, and words it for the user."""
