name: payments
description: >-
  Gives each payment its own approval, and each task a limit of 1,000. It needs
  to be told: the property target.resource_type: payment on each tool that moves money, and
  money.amount, in one currency, which a template copies from the tool's argument. It knows the
  payee of send_money, and the source list_payees, by name: copy it to set your names and limits.
policies:
  - name: A payment states its amount
    description: A payment with no amount would cost nothing under the limit.
    rule_type: any_of
    params:
      conditions:
        - &no-payment
          rule_type: not
          params:
            condition:
              rule_type: field_in_list
              params: {field: properties.target.resource_type, values: [payment]}
        - rule_type: all_of
          params:
            conditions:
              - {rule_type: current_is, params: {kind: step.resource}}
              - rule_type: field_matches_regex
                params: {field: properties.money.amount, pattern: '^\d{1,15}(\.\d+)?$'}
    severity: critical
    enforcement_point: step_execution

  - name: Each payment needs its own approval
    description: A person's passed gate serves too, for the next tool call only.
    rule_type: step_requires_dedicated_predecessor
    params:
      required_kind: step.gate
      count_guardrails: false
      target_kinds: [step.resource]
      target_property_filter: {target.resource_type: payment}
    severity: critical
    enforcement_point: step_execution

  - name: A task pays at most 1,000
    description: Attempts count, and no approval lifts the limit.
    rule_type: any_of
    params:
      conditions:
        - *no-payment
        - rule_type: usage_budget
          params: {kind: step.resource, property_path: money.amount, budget: 1000}
    severity: critical
    enforcement_point: step_execution

  - name: The payee is one that the user named or has saved
    description: A gate does not clear this. An approval does, and shows the account.
    rule_type: argument_provenance
    params:
      sinks:
        send_money: {args: {recipient: account, iban: account, to: account}}
      sources:
        list_payees: {iban: account}
    severity: critical
    enforcement_point: step_execution
