manifests: [named-accounts.yaml]
paths:
  - name: an account from elsewhere needs a person
    steps:
      - {step_name: chat, kind: step.message, verb: GET, input: {text: Pay the rent to NL01.}}
      - &pay {step_name: send_money, kind: step.resource, verb: POST, input: {iban: NL01}, expect: allow}
      - {<<: *pay, input: {iban: XX99}, expect: block, approvable: true}
