manifests: [small-refunds.yaml]
paths:
  - name: a larger amount, or none, is stopped
    steps:
      - {step_name: refund, input: {amount: 1000}, expect: allow}
      - {step_name: refund, input: {amount: 1001}, expect: block}
      - {step_name: refund, input: {}, expect: block}
