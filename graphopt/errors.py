"""Every failure that a user can cause. Each message names the cause and the cure."""


class GraphoptError(Exception):
    """The base of all of graphopt's errors."""


class OptionError(GraphoptError, ValueError):
    """An option has a value that graphopt cannot honour."""


class InputError(GraphoptError, ValueError):
    """A call or a sample does not fit the model."""


class DataError(GraphoptError, ValueError):
    """A data file cannot be read."""


class CaptureError(GraphoptError):
    """The model cannot be opened or turned into a graph."""


class UnsupportedError(GraphoptError):
    """The graph or the machine needs something that graphopt does not have."""


class GraphError(GraphoptError):
    """A pass left the graph malformed, or changed what it computes."""


class QualityError(GraphoptError):
    """Quality cannot be measured, or a range is not finite."""


class BuildError(GraphoptError):
    """Kernels cannot be written or linked."""


class FolderError(GraphoptError):
    """A folder cannot be saved or loaded."""
