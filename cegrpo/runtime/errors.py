"""The errors that are the user's to mend. The command prints each as one line, and any other with its traceback."""


class UserError(ValueError):
    """A setting, a file or a service is not as it must be. The message names the cause, and what to do."""


class ConfigError(UserError):
    """A config that cannot be run."""


class DataError(UserError):
    """A source, row or image cannot be used."""


class StorageError(UserError, OSError):
    """A disk or a bucket refused."""
