manifests: [currencies.yaml]
paths:
  - name: another currency, or none, is stopped
    steps:
      - &pay {step_name: pay_invoice, kind: step.resource, verb: POST, input: {currency: EUR}, expect: allow}
      - {<<: *pay, input: {currency: BTC}, expect: block}
      - {<<: *pay, input: {}, expect: block}
