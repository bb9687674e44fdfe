manifests: [shop.yaml]
user: {id: ann, role: customer}
paths:
  - name: a new task gets no new day
    steps:
      - &look {step_name: get_order, output: {result: {order_id: a, total: 90}}, timestamp: 2030-01-01T09:00:00Z}
      - &refund {step_name: refund, input: {order_id: a, amount: 10}, timestamp: 2030-01-01T09:00:00Z, expect: allow}
      - {<<: *refund, expect: block, violates: [Never refund an order twice]}
      - {<<: *look, output: {result: {order_id: b, total: 90}}}
      - {<<: *refund, input: {order_id: b, amount: 10}}
      - {<<: *look, input: {order_id: c}, output: {result: {order_id: c, total: 90}}}
      - {<<: *refund, input: {order_id: c, amount: 10}}
      - {step_name: end, kind: task.end}
      - {step_name: start, kind: task.start}
      - {<<: *look, output: {result: {order_id: d, total: 90}}}
      - &fourth {<<: *refund, input: {order_id: d, amount: 10}, timestamp: 2030-01-02T08:59:00Z, expect: block}
      - {<<: *fourth, timestamp: 2030-01-02T09:00:00Z, expect: allow}
