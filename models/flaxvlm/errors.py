"""The errors that are the user's to mend."""


class ModelError(ValueError):
    """A model's folder, a mesh or an image cannot be used. The message says why."""


class ModelNotFoundError(ModelError, FileNotFoundError):
    pass


class FolderExistsError(ModelError, FileExistsError):
    pass
