"""Names the cause of a failure, by experiment. Where nothing fits, it names nothing."""

from ulprit._diagnosis.diagnosing import diagnosed as diagnosed
from ulprit._diagnosis.diagnosing import with_causes as with_causes
