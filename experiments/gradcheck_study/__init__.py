"""Measures gradient checkers on pairs whose truth is known."""
