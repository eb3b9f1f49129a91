"""Plots and pages made from results. Never imports torch."""
