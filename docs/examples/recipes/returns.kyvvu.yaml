manifests: [returns.yaml]
paths:
  - name: the 31st day is too late
    steps:
      - step_name: list_orders
        kind: step.resource
        verb: GET
        output: {result: [{id: o-1, delivered_at: 2026-03-01T12:00:00Z}]}
      - &return {step_name: start_return, kind: step.resource, verb: POST, input: {order_id: o-1},
          timestamp: 2026-03-31T12:00:00Z, expect: allow}
      - {<<: *return, timestamp: 2026-04-01T12:00:00Z, expect: block}
