"""The Optax wrapper, its state, and the Collage paper's AdamW."""
