"""Records, and the tables that rank them."""
