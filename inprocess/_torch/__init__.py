"""Every use of a private name of torch's or Gloo's. tests/_torch fails when one of them moves."""
