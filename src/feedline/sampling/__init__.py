"""Which sample stands at each position of an epoch, and which of them a rank reads at each step."""
