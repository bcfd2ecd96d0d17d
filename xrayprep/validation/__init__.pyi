from .rules import Rules as Rules
