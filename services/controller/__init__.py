"""Each job has one controller, which places the actors and drives them."""
