"""The client's side of `api_url`. Only a client that has one imports it."""
