"""How a job's ranks are laid out, and what each may use of its machine."""
