"""Measurements on a trained model, their plots, and the figures that the paper reports."""
