"""Datasets, and how the loader reads them."""
