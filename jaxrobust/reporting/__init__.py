"""Tables, plots and summaries of stored rows. Nothing here runs a model or reads a config."""
