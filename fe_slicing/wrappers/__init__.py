"""Arrays that come wrapped in metadata: taking it off the inputs, and putting on the results what still holds."""
