"""Readers for tensors in files and logs. A file is known by its content first, and by its name second."""

from ulprit._readers.model import Contents as Contents
from ulprit._readers.model import FileTensor as FileTensor
from ulprit._readers.model import Hints as Hints
from ulprit._readers.opening import read as read
from ulprit._readers.opening import read_all as read_all
from ulprit._readers.opening import require_tensors as require_tensors
