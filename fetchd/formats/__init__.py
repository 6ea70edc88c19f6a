"""What bytes mean: a reader and a layout for each format, with no network code."""
