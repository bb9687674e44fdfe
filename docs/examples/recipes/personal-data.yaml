name: personal-data
tools:
  read_crm: {verb: GET, properties: {data: {classification: pii}}}
policies:
  - name: No e-mail after personal data was read
    tool: send_email
    rule_type: tainted_path_block
    params:
      taint_kind: step.resource
      taint_property_filter: {data.classification: pii}
      target_kinds: [step.resource]
    then: block
