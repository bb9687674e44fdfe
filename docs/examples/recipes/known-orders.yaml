name: known-orders
remember:
  order: {tool: get_order, key: result.id}
policies:
  - name: Refund only an order that was looked up, and at most its total
    tool: refund
    require: input.amount <= order(input.order_id).total
