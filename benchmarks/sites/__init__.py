"""The experiments on public data sets that produce the tables of the documentation."""
