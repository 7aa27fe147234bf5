"""One controller per job: it places the actors and drives them."""
