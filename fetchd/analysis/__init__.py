"""Questions about weights that take their values: statistics, and differences."""
