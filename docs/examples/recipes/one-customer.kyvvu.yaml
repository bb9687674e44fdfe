manifests: [one-customer.yaml]
paths:
  - name: a second customer is not served
    steps:
      - &read {step_name: get_profile, kind: step.resource, verb: GET, input: {customer_id: c-1}, expect: block}
      - &verify {<<: *read, step_name: verify_customer, output: {result: {verified: true}}, expect: allow}
      - {<<: *read, expect: allow}
      - {<<: *verify, input: {customer_id: c-2}}
      - {<<: *read, input: {customer_id: c-2}}
