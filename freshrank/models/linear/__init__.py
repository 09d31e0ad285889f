"""The linear models, which learn row by row: FTRL and a Bayesian logistic regression."""
