"""The Python API. Its public names are those that `cegrpo` exports."""
