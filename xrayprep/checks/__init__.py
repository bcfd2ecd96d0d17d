"""The checks behind `validate`, their settings, and its report formats."""
