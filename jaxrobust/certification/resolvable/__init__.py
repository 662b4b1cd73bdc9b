"""Certificates for transformations that the smoothing distribution resolves."""
