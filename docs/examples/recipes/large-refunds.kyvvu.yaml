manifests: [large-refunds.yaml]
paths:
  - name: only a large one asks
    steps:
      - &refund {step_name: refund, kind: step.resource, verb: POST, input: {amount: 200}, expect: allow}
      - {<<: *refund, input: {amount: 201}, expect: block, approvable: true}
      - {<<: *refund, input: {amount: lots}, expect: block, approvable: false}
