"""Choosing rows of point clouds: the farthest points, and the first rows within a radius."""
