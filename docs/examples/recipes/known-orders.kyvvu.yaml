manifests: [known-orders.yaml]
paths:
  - name: the lookup sets the most
    steps:
      - &refund {step_name: refund, kind: step.resource, verb: POST, input: {order_id: o-1, amount: 80}, expect: block}
      - {step_name: get_order, kind: step.resource, verb: GET, output: {result: {id: o-1, total: 80}}}
      - {<<: *refund, input: {order_id: o-1, amount: 81}}
      - {<<: *refund, expect: allow}
