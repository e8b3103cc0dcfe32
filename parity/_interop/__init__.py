"""Carries gradients, optimizer states and whole runs from one framework to the other."""
