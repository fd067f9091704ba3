from fake_geometry3k import write_geometry3k  # noqa: F401
