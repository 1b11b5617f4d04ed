"""`Loader`: its arguments, its iterator and its position."""
