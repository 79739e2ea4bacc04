"""Measuring a model from outside, by calling it on made-up inputs: its lengths, its reach, and its stride."""
