"""Readers of models that other libraries saved. `models.loading.IMPORTERS` lists the importers."""
