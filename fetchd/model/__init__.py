"""The values that every other package is written against."""
