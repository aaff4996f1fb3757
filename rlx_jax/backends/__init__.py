"""The implementations. Each owns only its loads, matmuls and barriers."""
