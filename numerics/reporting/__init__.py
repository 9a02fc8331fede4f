"""Views of the frozen records. Nothing here measures or judges, and nothing imports torch."""
