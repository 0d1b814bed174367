"""From a row in any dialect to a canonical record."""
