"""Makes the batches of planned steps, on threads or in processes, and delivers them to their device."""
