"""Running the work: threads, processes, buffers and delivery."""
