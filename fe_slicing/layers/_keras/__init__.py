"""Reading a Keras model's layers."""
