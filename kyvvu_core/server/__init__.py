"""`kyvvu serve`: keys, REST routes, pages and the approvals inbox, over one journal."""
