"""The communication back ends behind one interface, and the process groups that use them."""
