"""Stored answers for tests, and the review of typed-in ones."""

from ulprit._goldens.review import Review as Review
from ulprit._goldens.review import review_golden as review_golden
