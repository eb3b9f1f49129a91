"""Transfer learning on images: `train` a classifier, `load` it, and `predict`."""

from regraft.errors import RegraftError
from regraft.version import __version__

__all__ = ["RegraftError", "__version__"]
