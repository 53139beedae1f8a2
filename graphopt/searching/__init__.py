"""`search`: the fastest model within the budget, by evolution (So et al. 2019)."""
