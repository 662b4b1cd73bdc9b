"""Denoised smoothing (Salman et al., NeurIPS 2020; Carlini et al., ICLR 2023)."""
