name: returns
remember:
  delivered_at: {tool: list_orders, each: result, key: item.id, value: item.delivered_at}
policies:
  - name: Returns are taken for 30 days after delivery
    tool: start_return
    require: now - timestamp(delivered_at(input.order_id)) <= duration("720h")
