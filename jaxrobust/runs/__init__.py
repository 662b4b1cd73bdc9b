"""The on-disk format of a run directory: records, rows, checkpoints and their identities."""
