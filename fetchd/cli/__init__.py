"""Verbs, tables and progress bars: the only code that prints."""
