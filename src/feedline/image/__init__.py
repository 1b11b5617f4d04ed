"""Images: what a transform means, and making its pixels."""
