"""Link prediction on WordNet 3.0."""
