"""The library call behind each subcommand: a config and a run directory in, stored results out.

Each call parses its config with `config.parse_config`, builds library objects with `factories`,
`datasets` and `loading`, and, if it scores images, stores one row for each through `resumable`.
"""
