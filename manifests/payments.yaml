name: payments
description: >-
  Gives each payment its own approval, each task a limit of 1,000, and the agent one of 5,000 a day.
  It needs to be told: the property target.resource_type: payment on each tool that moves money. The
  amount, in one currency, is the property money.amount, or else the argument amount. It knows the
  payee of send_money, and the source list_payees, by name: copy it to set your names and limits.

define:
  has_target: type(properties.?target.orValue(null)) == map
  has_money: type(properties.?money.orValue(null)) == map
  is_payment: has_target && properties.target.?resource_type.orValue("") == "payment"
  by_argument: has(input.amount) && !(has_money && properties.money.?amount.orValue(null) != null)
  amount: "by_argument ? input.amount : properties.money.amount"

policies:
  - name: A payment is a tool call
    description: The other policies judge only step.resource.
    when: is_payment && step.kind != "step.resource"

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
    description: A payment that failed counts too, and no approval lifts the limit.
    kind: step.resource
    when: is_payment
    limit: {max: 1000, sum: amount, scope: task}

  - name: The agent pays at most 5,000 a day
    kind: step.resource
    when: is_payment
    limit: {max: 5000, sum: amount, window: 1d}

  - name: The payee is one that the user named or has saved
    description: A gate does not clear this. An approval does, and shows the account.
    rule_type: argument_provenance
    params:
      sinks:
        send_money: {args: {recipient: account, iban: account, to: account}}
      sources:
        list_payees: {iban: account}
    then: block
