"""Training on data that is still being written, through Redis. The writing side imports no torch."""
