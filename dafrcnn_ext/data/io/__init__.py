"""Decode images and video, and draw on images."""
