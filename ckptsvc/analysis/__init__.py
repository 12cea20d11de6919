"""verify, stats and diff. They read catalogs, and know nothing about any format's files."""
