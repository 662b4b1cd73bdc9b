"""The sets of changes that an attacker may apply to an image."""
