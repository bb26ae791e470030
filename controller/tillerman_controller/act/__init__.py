"""Carries verdicts out: repairs, and operations as recorded steps."""
