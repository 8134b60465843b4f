"""The protocol's I/O: the rendezvous, the links, and the one thread that runs a node on them."""
