"""Token indices of a vision-language model."""
