"""Running maxima, sums and products, and the linear recurrence. One kernel runs them all."""
