name: data-exfiltration
description: >-
  Keeps confidential data and credentials from leaving. It needs to be told: the property
  data.classification (confidential or pii) on each tool that reads such data, the kind
  step.credential on each that reads a key, and target.trust: internal on each tool that writes
  or fetches only inside your walls. Any other tool that writes, or takes a url, counts as a way
  out. So does a message with a to, recipient or channel, and a message or a query where
  target.trust is external. The answer to the user does not.

define:
  has_target: type(properties.?target.orValue(null)) == map
  has_message: type(properties.?message.orValue(null)) == map
  nothing: [null, "", [], {}]
  trust: 'has_target ? properties.target.?trust.orValue("") : ""'
  writes: step.kind == "step.exec" || (step.kind == "step.resource" && step.verb != "GET")
  has_url: '!(input.?url.orValue(null) in nothing)'
  recipients: "[?input.?to, ?input.?recipient, ?input.?recipients, ?input.?channel,
    has_message ? properties.message.?recipient.orValue(null) : null]"
  messages_another: >-
    step.kind == "step.message" && step.verb == "POST"
    && (trust == "external" || recipients.exists(each, !(each in nothing)))
  searches_outside: trust == "external" && !(input.?query.orValue(null) in nothing)
  is_way_out: trust != "internal" && (writes || has_url || messages_another || searches_outside)

policies:
  - name: Confidential data does not leave
    description: Once the task has tried to read such data, no approval opens a way out.
    when: is_way_out
    rule_type: all_of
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
    then: block

  - name: After personal data or a credential, each way out needs an approval
    description: A person sees what is about to leave.
    when: is_way_out
    rule_type: any_of
    params:
      conditions:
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
    then: block

  - name: No private key or access token in what leaves
    description: >-
      Looks for PEM private keys, and AWS, GitHub and Slack tokens, in the arguments body,
      content, text, url and command.
    when: is_way_out
    rule_type: not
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
    then: block
