name: cost-control
description: >-
  Stops a task that loops, and a task or a day that spends too much. It needs to be told:
  usage.total_tokens on model steps, which the integrations fill in, and usage.cost_usd on each
  step.resource that is paid for by the call. Copy it to set your own limits.

define:
  usage: "type(properties.?usage.orValue(null)) == map ? properties.usage : {}"
  tokens: "usage.?total_tokens.orValue(null) == null ? 0.0 : usage.total_tokens"

policies:
  - name: A task makes the same call at most 10 times in 10 minutes
    kind: [step.resource, step.exec]
    limit: {max: 10, per: [step.name, input], window: 10m, scope: task}

  - name: A task makes at most 50 model calls
    rule_type: execution_max_steps
    params: {kind: step.model, max_steps: 50}
    then: block

  - name: A task makes at most 100 tool calls
    rule_type: execution_max_steps
    params: {kind: step.resource, max_steps: 100}
    then: block

  - name: A task runs at most 100 commands
    rule_type: execution_max_steps
    params: {kind: step.exec, max_steps: 100}
    then: block

  - name: The task has used more than 250,000 tokens
    rule_type: usage_budget
    params: {kind: step.model, property_path: usage.total_tokens, budget: 250000}
    severity: medium

  - name: A task stops after 500,000 tokens
    description: Usage is known after a call, so the call that crosses the limit still runs.
    rule_type: usage_budget
    params: {kind: step.model, property_path: usage.total_tokens, budget: 500000}
    then: block

  - name: Paid tools cost at most 5 dollars a task
    rule_type: usage_budget
    params: {kind: step.resource, property_path: usage.cost_usd, budget: 5}
    then: block

  - name: The agent stops after 10 million tokens a day
    kind: step.model
    limit: {max: 10000000, sum_after: tokens, window: 1d}

  - name: Paid tools cost at most 50 dollars a day
    kind: step.resource
    when: usage.?cost_usd.orValue(null) != null
    limit: {max: 50, sum: usage.cost_usd, window: 1d}
