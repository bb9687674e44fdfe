manifests: [auditors.yaml]
paths:
  - name: only the tool that reads runs
    user: {id: eve, role: auditor}
    steps:
      - {step_name: get_order, kind: step.resource, verb: POST, expect: allow}
      - {step_name: refund, kind: step.resource, verb: POST, expect: block}
