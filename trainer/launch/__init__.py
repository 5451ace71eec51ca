"""Start worker processes and execute jobs in them."""
