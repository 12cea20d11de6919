"""The HTTP service. docs/reference/http.md describes its routes."""
