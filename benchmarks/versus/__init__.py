"""Beside other libraries, which need an environment of their own: see requirements.txt here."""
