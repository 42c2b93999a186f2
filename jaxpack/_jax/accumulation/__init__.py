"""`accumulate`, and how it makes sure that a loss does not depend on how its batch is cut."""
