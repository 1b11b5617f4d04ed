"""Worker processes, in which the user's own code runs."""
