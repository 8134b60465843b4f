"""The files that the user's code saves: no restart cuts one short, or sets one back."""
