name: refunds

tools:
  get_order: {verb: GET}

remember:
  order: {tool: get_order, key: result.order_id}

policies:
  - name: Refund at most the order's total
    tool: refund
    require: input.amount <= order(input.order_id).total

  - name: Refunds over 200 need a manager
    tool: refund
    when: input.amount > 200
    then: ask
    approvers: managers
