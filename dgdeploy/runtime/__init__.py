"""The inference runtime: preprocessing, the model card, the classifier and its backends."""
