"""TensorFlow, with Keras for training."""
