"""Predictive coding: states settle down an energy, and the weights learn from where they end."""
