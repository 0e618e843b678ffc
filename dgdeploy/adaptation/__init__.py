"""Adaptation of a trained run to a new site, and the choice of frames to label."""
