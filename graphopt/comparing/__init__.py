"""`compare`: models take turns on the same inputs, and what is measured becomes a table, JSON or a page."""
