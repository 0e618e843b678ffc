"""Training: the model, the methods, augmentation and the training loop."""
