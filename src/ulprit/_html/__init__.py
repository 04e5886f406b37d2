"""Results as self-contained pages: no script, and nothing fetched. All text is escaped."""

from ulprit._html.pages import Listing as Listing
from ulprit._html.pages import Table as Table
from ulprit._html.pages import report_fragment as report_fragment
from ulprit._html.pages import write_page as write_page
from ulprit._html.pages import write_report as write_report
from ulprit._html.pages import write_suite as write_suite
