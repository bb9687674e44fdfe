name: auditors
tools:
  get_order: {verb: GET}
policies:
  - name: Auditors only read
    kind: [step.resource, step.exec]
    when: user.role == "auditor"
    require: step.verb == "GET"
