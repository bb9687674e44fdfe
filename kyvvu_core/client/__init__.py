"""What an application calls: `Kyvvu`, `@kv.step` and `PolicyEngine`."""
