"""The files of a step folder: their names, their contents, and whether they come from one save."""
