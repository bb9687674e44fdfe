manifests: [read-only-queries.yaml]
paths:
  - name: a second statement does not slip through
    steps:
      - {step_name: query, input: {sql: SELECT * FROM orders}, expect: allow}
      - {step_name: query, input: {sql: SELECT 1; DROP TABLE orders}, expect: block}
