manifests: [administrators.yaml]
paths:
  - name: nobody else does, nor a call with no user
    steps:
      - &delete {step_name: delete_account, kind: step.resource, verb: DELETE, expect: block}
      - {<<: *delete, user: {id: bob, role: support}}
      - {<<: *delete, user: {id: ada, role: admin}, expect: allow}
