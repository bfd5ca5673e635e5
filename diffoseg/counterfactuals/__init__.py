"""Counterfactual augmentation, after Ibrahim, Evans and Kamnitsas (arXiv 2609.14124).

`generator` learns what cases look like given their attributes. `augment` uses it to make those that
a data set lacks.
"""
