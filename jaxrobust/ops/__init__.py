"""Array primitives for the transforms. The backend profile selects among their implementations."""
