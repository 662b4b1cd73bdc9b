"""Certificates for rotation, scaling and user-defined transformations."""
