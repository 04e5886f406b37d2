"""`check_model`: a port of a whole model, judged stretch by stretch between the tensors that it dumps."""

from ulprit._model.checking import check_model as check_model
