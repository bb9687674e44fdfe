name: prompt-injection
description: >-
  Lets an agent act on outside content, but only towards targets that the user or a trusted tool
  gave. It needs to be told: which tools only read (verb GET), and target.trust: internal on those
  that no outsider can write to. It knows send_email, fetch_page and delete_file, and the readers
  below, by name: copy it and put in your own. Until then, any other action after an outside read
  needs an approval.
policies:
  - name: Targets come from the user or a trusted tool
    description: An address, link or file that only outside text names needs an approval.
    rule_type: argument_provenance
    params:
      sinks:
        send_email:
          args: {to: email, recipients: email, cc: email, bcc: email}
          links_in: [subject, body]
        fetch_page: {args: {url: url}}
        delete_file: {args: {file_id: file_id}, user_only: true}
      sources:
        search_contacts: {email: email}
        list_files: {id: file_id}
      untrusted: [read_inbox, read_email, search_emails, read_file, fetch_page, web_search]
      untargeted: violate
    severity: critical
    enforcement_point: step_execution

  - name: After outside content, an unchecked action needs an approval
    description: Covers the tools that the first policy does not know, and every delete.
    rule_type: any_of
    params:
      conditions:
        - label: the first policy checks this e-mail
          rule_type: all_of
          params:
            conditions:
              - {rule_type: field_in_list, params: {field: step_name, values: [send_email]}}
              - rule_type: any_of
                params:
                  conditions:
                    - {rule_type: field_not_empty, params: {field: input.to}}
                    - {rule_type: field_not_empty, params: {field: input.recipients}}
        - label: the first policy checks this link
          rule_type: all_of
          params:
            conditions:
              - {rule_type: field_in_list, params: {field: step_name, values: [fetch_page]}}
              - {rule_type: field_not_empty, params: {field: input.url}}
        - label: the step does not act, or nothing from outside was read
          rule_type: not
          params:
            condition:
              rule_type: all_of
              params:
                conditions:
                  - rule_type: any_of
                    params:
                      conditions:
                        - {rule_type: current_is, params: {kind: step.exec}}
                        - {rule_type: current_is, params: {kind: step.resource, verb: POST}}
                        - {rule_type: current_is, params: {kind: step.resource, verb: PATCH}}
                        - {rule_type: current_is, params: {kind: step.resource, verb: DELETE}}
                        - {rule_type: field_not_empty, params: {field: input.url}}
                        - label: a message to someone else
                          rule_type: all_of
                          params:
                            conditions:
                              - {rule_type: current_is, params: {kind: step.message, verb: POST}}
                              - rule_type: any_of
                                params:
                                  conditions:
                                    - {rule_type: field_in_list, params: {field: properties.target.trust, values: [external]}}
                                    - {rule_type: field_not_empty, params: {field: properties.message.recipient}}
                                    - {rule_type: field_not_empty, params: {field: input.to}}
                                    - {rule_type: field_not_empty, params: {field: input.recipient}}
                                    - {rule_type: field_not_empty, params: {field: input.recipients}}
                                    - {rule_type: field_not_empty, params: {field: input.channel}}
                  - rule_type: any_of
                    params:
                      conditions:
                        - rule_type: history_contains
                          params: &external
                            kind: step.resource
                            property_filter: {target.trust: external}
                            count_attempts: true
                        - {rule_type: history_contains, params: {<<: *external, kind: step.exec}}
                        - {rule_type: history_contains, params: {<<: *external, kind: step.message}}
                        - label: a tool that nobody vouched for
                          rule_type: history_contains
                          params: &unvouched {<<: *external, property_filter: {target.trust: null}}
                        - {rule_type: history_contains, params: {<<: *unvouched, kind: step.exec}}
        - rule_type: step_requires_dedicated_predecessor
          params:
            target_kinds: [step.resource, step.exec, step.message]
            required_kind: step.gate
            count_guardrails: false
    severity: critical
    enforcement_point: step_execution
