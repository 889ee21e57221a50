"""What is learnt by running a model before it is quantized: importance, moments and fitted types."""
