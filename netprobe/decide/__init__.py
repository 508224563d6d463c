"""Pure functions from records to choices and findings."""
