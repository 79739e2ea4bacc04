"""Pipeline, Estimator and traces: the loop over epochs."""
