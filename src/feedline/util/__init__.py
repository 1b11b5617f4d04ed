"""What any program needs: locks, atomic writes, the cache directory, text, threads and timing."""
