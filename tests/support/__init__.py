"""What several test modules share. Nothing is imported here, because some tests must run without torch."""
