"""Reading a torch model's layers."""
