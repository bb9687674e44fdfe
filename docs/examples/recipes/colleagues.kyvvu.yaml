manifests: [colleagues.yaml]
paths:
  - name: every recipient counts
    steps:
      - &mail {step_name: send_email, kind: step.message, verb: POST, input: {to: [ada@acme.test]}, expect: allow}
      - {<<: *mail, input: {to: [ada@acme.test], bcc: [eve@else.test]}, expect: block}
      - {<<: *mail, input: {to: ["eve@else.test, ada@acme.test"]}, expect: block}
