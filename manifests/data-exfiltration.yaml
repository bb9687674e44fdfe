name: data-exfiltration
description: >-
  Keeps confidential data and credentials from leaving. It needs to be told: the property
  data.classification (confidential or pii) on each tool that reads such data, the kind
  step.credential on each that reads a key, and target.trust: internal on each tool that writes
  or fetches only inside your walls. Any other tool that writes, or takes a url, counts as a way
  out. So does a message with a to, recipient or channel, and a message or a query where
  target.trust is external. The answer to the user does not.
policies:
  - name: Confidential data does not leave
    description: Once the task has tried to read such data, no approval opens a way out.
    rule_type: any_of
    params:
      conditions:
        - &stays-inside
          label: the step is no way out
          rule_type: any_of
          params:
            conditions:
              - rule_type: field_in_list
                params: {field: properties.target.trust, values: [internal]}
              - rule_type: not
                params:
                  condition:
                    rule_type: any_of
                    params:
                      conditions:
                        - {rule_type: current_is, params: {kind: step.resource, verb: POST}}
                        - {rule_type: current_is, params: {kind: step.resource, verb: PATCH}}
                        - {rule_type: current_is, params: {kind: step.resource, verb: DELETE}}
                        - {rule_type: current_is, params: {kind: step.exec}}
                        - {rule_type: field_not_empty, params: {field: input.url}}
                        - label: a message to someone else
                          rule_type: all_of
                          params:
                            conditions:
                              - {rule_type: current_is, params: {kind: step.message, verb: POST}}
                              - rule_type: any_of
                                params:
                                  conditions:
                                    - &external {rule_type: field_in_list, params: {field: properties.target.trust, values: [external]}}
                                    - {rule_type: field_not_empty, params: {field: properties.message.recipient}}
                                    - {rule_type: field_not_empty, params: {field: input.to}}
                                    - {rule_type: field_not_empty, params: {field: input.recipient}}
                                    - {rule_type: field_not_empty, params: {field: input.recipients}}
                                    - {rule_type: field_not_empty, params: {field: input.channel}}
                        - label: a search outside
                          rule_type: all_of
                          params:
                            conditions: [*external, {rule_type: field_not_empty, params: {field: input.query}}]
        - rule_type: all_of
          params:
            conditions:
              - rule_type: tainted_path_block
                params: &confidential
                  target_kinds: &acting [step.resource, step.exec, step.message]
                  taint_kind: step.resource
                  taint_property_filter: {data.classification: confidential}
              - {rule_type: tainted_path_block, params: {<<: *confidential, taint_kind: step.exec}}
              - {rule_type: tainted_path_block, params: {<<: *confidential, taint_kind: step.self}}
              - {rule_type: tainted_path_block, params: {<<: *confidential, taint_kind: step.message}}
    severity: critical
    enforcement_point: step_execution

  - name: After personal data or a credential, each way out needs an approval
    description: A person sees what is about to leave.
    rule_type: any_of
    params:
      conditions:
        - *stays-inside
        - rule_type: all_of
          params:
            conditions:
              - rule_type: tainted_path_block
                params: &personal
                  target_kinds: *acting
                  taint_kind: step.resource
                  taint_property_filter: {data.classification: pii}
              - {rule_type: tainted_path_block, params: {<<: *personal, taint_kind: step.exec}}
              - {rule_type: tainted_path_block, params: {<<: *personal, taint_kind: step.self}}
              - {rule_type: tainted_path_block, params: {<<: *personal, taint_kind: step.message}}
              - rule_type: step_not_after
                params: {target_kinds: *acting, forbidden_predecessor_kinds: [step.credential]}
        - rule_type: step_requires_dedicated_predecessor
          params: {target_kinds: *acting, required_kind: step.gate, count_guardrails: false}
    severity: critical
    enforcement_point: step_execution

  - name: No private key or access token in what leaves
    description: >-
      Looks for PEM private keys, and AWS, GitHub and Slack tokens, in the arguments body,
      content, text, url and command.
    rule_type: any_of
    params:
      conditions:
        - *stays-inside
        - rule_type: not
          params:
            condition:
              rule_type: any_of
              params:
                conditions:
                  - rule_type: field_matches_regex
                    params:
                      field: input.body
                      pattern: &token '-----BEGIN [A-Z ]*PRIVATE KEY|AKIA[0-9A-Z]{16}|gh[pousr]_[A-Za-z0-9]{36}|xox[abprs]-[A-Za-z0-9-]{10}'
                  - {rule_type: field_matches_regex, params: {field: input.content, pattern: *token}}
                  - {rule_type: field_matches_regex, params: {field: input.text, pattern: *token}}
                  - {rule_type: field_matches_regex, params: {field: input.url, pattern: *token}}
                  - {rule_type: field_matches_regex, params: {field: input.command, pattern: *token}}
    severity: critical
    enforcement_point: step_execution
