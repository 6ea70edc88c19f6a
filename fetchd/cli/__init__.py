"""Verbs and tables: the only code that prints, apart from progress bars."""
