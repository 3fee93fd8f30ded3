"""Joins the other folders: it opens a Run, and hands each of them its own few settings."""
