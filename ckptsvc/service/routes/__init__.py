"""One module for each group of routes. Each has a `routes` function that builds its router."""
