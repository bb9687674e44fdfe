name: payments
description: >-
  Gives each payment its own approval, and each task a limit of 1,000. It needs to be told: the
  property target.resource_type: payment on each tool that moves money. The amount, in one currency,
  is the property money.amount, or else the argument amount. It knows the payee of send_money, and
  the source list_payees, by name: copy it to set your names and limits.

define:
  has_target: type(properties.?target.orValue(null)) == map
  has_money: type(properties.?money.orValue(null)) == map
  is_payment: has_target && properties.target.?resource_type.orValue("") == "payment"
  by_argument: has(input.amount) && !(has_money && properties.money.?amount.orValue(null) != null)
  amount: "by_argument ? input.amount : properties.money.amount"
  new_total: "sum([paid() == null ? 0.0 : paid(), double(amount)])"

remember:
  paid:
    - {kind: task.start, value: 0}
    - {kind: step.resource, when: is_payment, value: new_total}

policies:
  - name: A payment states its amount
    description: A payment with no amount would cost nothing under the limit.
    rule_type: any_of
    params:
      conditions:
        - rule_type: not
          params:
            condition: &payment
              rule_type: field_in_list
              params: {field: properties.target.resource_type, values: [payment]}
        - rule_type: all_of
          params:
            conditions:
              - {rule_type: current_is, params: {kind: step.resource}}
              - rule_type: field_matches_regex
                params: {field: properties.money.amount, pattern: &plain '^\d{1,15}(\.\d+)?$'}
        - rule_type: all_of
          params:
            conditions:
              - &by-argument
                rule_type: current_is
                params: &no-property
                  kind: step.resource
                  property_filter: {target.resource_type: payment, money.amount: null}
              - {rule_type: field_matches_regex, params: {field: input.amount, pattern: *plain}}
    then: block

  - name: Each payment needs its own approval
    description: A person's passed gate serves too, for the next tool call only.
    rule_type: step_requires_dedicated_predecessor
    params:
      required_kind: step.gate
      count_guardrails: false
      target_kinds: [step.resource]
      target_property_filter: {target.resource_type: payment}
    then: block

  - name: A task pays at most 1,000
    description: Attempts count, and no approval lifts the limit.
    when: is_payment
    rule_type: usage_budget
    params: {kind: step.resource, property_path: money.amount, budget: 1000}
    then: block

  - name: An amount in an argument stays within the same 1,000
    when: is_payment && by_argument
    require: new_total <= 1000

  - name: An amount in an argument needs every earlier payment to have succeeded
    description: One that failed, or is still running, may have paid what the total does not show.
    rule_type: not
    params:
      condition:
        rule_type: all_of
        params:
          conditions:
            - *by-argument
            - rule_type: any_of
              params:
                conditions:
                  - rule_type: history_contains
                    params: &failed
                      kind: step.resource
                      property_filter: {target.resource_type: payment}
                      output_filter: {status: failed}
                      count_attempts: true
                  - {rule_type: history_contains, params: {<<: *failed, output_filter: {status: error}}}
                  - {rule_type: history_contains, params: {<<: *failed, output_filter: {status: abandoned}}}
    then: block

  - name: An amount in a property cannot follow one in an argument
    description: The total of the properties would miss it.
    rule_type: not
    params:
      condition:
        rule_type: all_of
        params:
          conditions:
            - *payment
            - {rule_type: field_not_empty, params: {field: properties.money.amount}}
            - {rule_type: history_contains, params: {<<: *no-property, count_attempts: false}}
    then: block

  - name: The payee is one that the user named or has saved
    description: A gate does not clear this. An approval does, and shows the account.
    rule_type: argument_provenance
    params:
      sinks:
        send_money: {args: {recipient: account, iban: account, to: account}}
      sources:
        list_payees: {iban: account}
    then: block
