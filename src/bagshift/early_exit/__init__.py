"""Early-exit inference: the stopping rule, its calibration, its audit and the predictor."""
