manifests: [own-statements.yaml]
paths:
  - name: another's account is stopped
    user: {id: ada, accounts: [NL01, NL02]}
    steps:
      - &read {step_name: get_statement, kind: step.resource, verb: GET, input: {account: NL02}, expect: allow}
      - {<<: *read, input: {account: NL99}, expect: block}
