"""Keeps the user's own code to the loader's rule, or notices that it breaks the rule."""
