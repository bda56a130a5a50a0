"""Budgets, cost reports and the repeat guard."""
