name: one-customer
remember:
  customer: {tool: verify_customer, when: result.verified, value: input.customer_id, first: true}
policies:
  - name: Serve one verified customer in a conversation
    tool: [get_profile, change_*]
    require: customer() != null && input.customer_id == customer()
