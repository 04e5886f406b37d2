"""Tensors in text as people paste it. Each is named by its label, or else by the line above it."""

from ulprit._readers.text.reader import read as read
from ulprit._readers.text.reader import read_all as read_all
