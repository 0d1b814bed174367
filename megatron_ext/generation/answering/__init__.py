"""Answer the rows of a data file, for `generate`."""
