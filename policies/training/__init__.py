"""The backward pass: `value_and_grad`, microbatches and gradient release."""
